"""Trees: the one way in which files are listed, named, stored, fetched, put in place and collected.

A project, a data set, a package, an output and a checkpoint are each a list of `File`s, whose content is named by its
hash, a block at a time. The list is itself a block, and its key names the tree. So a tree never changes, and whoever
has its key can take its blocks from anyone, and check them.

    scan ──▶ Lent ──┐                        ┌──▶ Store        packs of blocks, on the head and on hosts
                    ├──▶ Exchange.fetch ─────┼──▶ Checkouts    read-only folders: data sets and packages
            Store ──┘    checks each block   ├──▶ write_files  a job's own copy
                                             └──▶ Landing      outputs, among the user's files

Everything here blocks, so a daemon calls it in a thread.
"""
