"""A disk that shows what a power cut would leave of a folder, at each step of some work.

A file's content lasts only as it was at its last flush. A folder's names are either as at its last flush or as they
are now, which is drawn by chance for each folder, since disks do write names in their own time.
"""

import contextlib
import os
import shutil
import stat

import pytest

from clusterctl.base import system

STEPS = "fsync", "rename", "replace", "link", "unlink", "rmdir", "mkdir", "pwrite"


class Disk:
    def __init__(self, root, chance):
        self.root = root
        self.cuts = []  # Each has what the disk would hold, and what `promised` was at the time.
        self.promised = False
        self._chance = chance
        self._open = {}  # By inode. While a descriptor is open, no other file can get that number.
        self._flushed = {}

    @contextlib.contextmanager
    def watching(self):
        """Take all that is there as flushed, and note the cuts until the block ends."""
        self._flush_all()
        with pytest.MonkeyPatch.context() as patch:
            for name in STEPS:
                patch.setattr(os, name, self._as_step(self._fsync if name == "fsync" else getattr(os, name)))
            patch.setattr(system, "swap", self._as_step(system.swap))
            patch.setattr(system, "flush_disk", self._as_step(lambda _: self._flush_all()))
            yield
            self.promised = True
            self._cut()
        for descriptor in self._open.values():
            os.close(descriptor)

    def restarts(self):
        """Make the folder as each of the cuts has left it, and say whether the work had ended by then."""
        for image, promised in self.cuts:
            shutil.rmtree(self.root)
            _restore(self.root, image)
            yield promised

    def _as_step(self, action):
        def step(*arguments, **options):
            self._cut()
            return action(*arguments, **options)

        return step

    def _cut(self):
        root = self._inode(os.open(self.root, os.O_RDONLY))
        for share, killed in (0, False), (0.5, False), (1, False), (1, True):
            if (cut := (self._image(root, share, killed), self.promised)) not in self.cuts:
                self.cuts.append(cut)

    def _image(self, inode, share, killed):
        """`share` of the folders keep their present names. If the process is only `killed`, all content is kept too."""
        now = self._read(inode)
        if isinstance(now, dict):
            names = now if self._chance.random() < share else self._flushed.get(inode, {})
            return {name: self._image(each, share, killed) for name, each in names.items()}
        return now if killed else self._flushed.get(inode, (b"", now[1], now[2]))

    def _read(self, inode):
        descriptor = self._open[inode]
        found = os.fstat(descriptor)
        if stat.S_ISDIR(found.st_mode):
            names = os.listdir(descriptor) if found.st_nlink else ()
            return {name: self._inode(os.open(name, os.O_RDONLY, dir_fd=descriptor)) for name in sorted(names)}
        return os.pread(descriptor, found.st_size, 0), stat.S_IMODE(found.st_mode), found.st_mtime_ns

    def _inode(self, descriptor):
        inode = os.fstat(descriptor).st_ino
        if self._open.setdefault(inode, descriptor) != descriptor:
            os.close(descriptor)
        return inode

    def _fsync(self, descriptor):
        inode = self._inode(os.dup(descriptor))
        self._flushed[inode] = self._read(inode)

    def _flush_all(self):
        for path in self.root, *self.root.rglob("*"):
            inode = self._inode(os.open(path, os.O_RDONLY))
            self._flushed[inode] = self._read(inode)


def _restore(path, image):
    if isinstance(image, dict):
        path.mkdir()
        for name, each in image.items():
            _restore(path / name, each)
    else:
        path.write_bytes(image[0])
        path.chmod(image[1])
        os.utime(path, ns=(image[2], image[2]))
