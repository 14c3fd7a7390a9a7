"""A delivery as a node would make it, from the texts that its files had and have."""

import os
from pathlib import Path

from clusterctl.protocol.stored import Change, Delivery, File
from clusterctl.trees.entries import Block, with_content
from clusterctl.trees.fetch import BlockExchange
from clusterctl.trees.landing import Landing
from clusterctl.trees.lent import Lent


def fetch_from(*sources):
    return lambda blocks, *also: BlockExchange(None, *sources).fetch(blocks, None, *also)


def version(path, text, lent):
    """Describe a file with that text, whose block is added to `lent`."""
    return with_content(File(str(path), "", 0, False, 0o644, 10**18), [Block(lent.add_bytes(text.encode()), len(text))])


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def texts(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


class Work:
    """A task of job 7 on the node n1 has turned the files `before` into those `after`. `whole` is its checkpoint."""

    def __init__(self, home, before, after, whole=""):
        self.lent = Lent()
        folders = {str(home / folder) for name in after if whole for folder in Path(name).parents[:-1]}
        changes = [Change(path, File(path, "", 0), node="n1") for path in sorted(folders)]
        for name in sorted({*before, *after}):
            old, new = (
                version(home / name, each[name], self.lent) if name in each else None for each in (before, after)
            )
            if whole or old != new:
                changes.append(Change(str(home / name), new, old, node="n1"))
        self.delivery = Delivery(changes, str(home), (), 7, str(home / whole) if whole else "")
        self.notes = home.with_name("notes")

    def with_folder(self, path, mode=0o755, was=None):
        """List a folder, which the job took with the mode `was`, or in place of what the delivery deletes there."""
        changes = {change.path: change for change in self.delivery.changes}
        folder = File(str(path), "", 0, True, mode)
        before = changes.get(str(path), Change(str(path), None, was and folder._replace(mode=was), node="n1"))
        self.delivery = self.delivery._replace(changes=[*(changes | {str(path): before._replace(new=folder)}).values()])
        return self

    def landing(self):
        return Landing(self.notes, "1", self.delivery)

    def land(self):
        """Give the names of what has landed beside the user's files."""
        landing = self.landing()
        landing.stage(fetch_from(self.lent))
        beside = landing.commit()
        landing.forget()
        return sorted(map(os.path.basename, beside))


def is_sent(entry):
    """Say whether an entry of a project's tree is a file that goes ahead."""
    return entry.key and entry.path and not entry.path.endswith("/")
