"""Trees: the one way in which files are listed, named, stored, fetched, put in place and collected.

A project, a data set, a package, an output and a checkpoint are each a list of `File`s, whose content is named by its
hash, a block at a time. The list is itself a block, and its key names the tree. So a tree never changes, and whoever
has its key can take its blocks from anyone, and check them.

    scan ──▶ Lent ──┐                        ┌──▶ Store        packs of blocks, on the head and on hosts
                    ├──▶ fetch ──────────────┼──▶ Checkouts    read-only folders: data sets and packages
            Store ──┘    checks each block   ├──▶ write_file   a job's own copy
                                             └──▶ Landing      outputs, among the user's files

    entries, listings          What a tree lists, and how it folds the files that stay at home
    scan, lent                 Hashing files, and serving their blocks from where they lie
    fetch                      Moving blocks between machines
    store, checkout, collect   Keeping blocks and trees on a disk, and removing them
    landing                    The rule for the user's files, with `placing`, `clashes` and `journals`
    overlay                    Deliveries that have yet to land

Everything here blocks, so a daemon calls it in a thread.
"""
