"""Holding tasks at a known point until the test lets them go."""

import os
import time


class Gate:
    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder

    def __call__(self, value=None):
        """In a task: say that it has come this far, and wait."""
        (self.folder / f"{os.getpid()}-{os.urandom(4).hex()}").touch()
        while not (self.folder / "open").exists():
            time.sleep(0.01)
        return value

    def arrivals(self):
        """The process ids of those that have come."""
        return [int(path.name.split("-")[0]) for path in self.folder.glob("*-*")]

    def wait_for(self, count=1):
        from tests.servers import wait_until

        wait_until(lambda: len(self.arrivals()) >= count)
        return self.arrivals()

    def open(self):
        (self.folder / "open").touch()
