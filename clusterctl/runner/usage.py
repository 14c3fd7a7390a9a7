"""A runner measures the CPU time and the memory of each attempt, with a care that grows with its length.

A short call costs one clock reading. The node samples the longer ones as well (`node/monitor.py`).
"""

import os
import resource
import time

from clusterctl.base import processes, system

# No child process can come and go in less time than this.
_CHILD_SECONDS = 0.0002
# In less time than this, a call adds little to its runner's memory, and a look at /proc would slow it down.
_BRIEF_SECONDS = 0.01


class Meter:
    """Takes readings, each of the time since the last. The node adds what several processes have in memory together."""

    def __init__(self) -> None:
        self._own = time.process_time()
        self._reaped = self._living = 0.0
        self._largest_child = 0
        self._resident = system.resident_with_files(os.getpid())

    def skip(self) -> None:
        """Charge no task for what the runner has done since the last reading."""
        self._own = time.process_time()

    def read(self, seconds: float) -> tuple[float, int]:
        """Give the CPU time and the peak of a call that took that long."""
        before, self._own = self._own, time.process_time()
        if seconds < _CHILD_SECONDS:
            return self._own - before, self._resident
        cpu, peak = self._own - before, self._resident
        others, usage = self._reaped + self._living, resource.getrusage(resource.RUSAGE_CHILDREN)
        reaped, self._reaped = self._reaped, usage.ru_utime + usage.ru_stime
        if seconds > _BRIEF_SECONDS or (self._living and reaped != self._reaped):
            self._living = _cpu_of_descendants()
            peak, self._resident = system.take_peak(), system.resident_with_files(os.getpid())
        if system.peak_in(usage) > self._largest_child:
            self._largest_child = system.peak_in(usage)
            peak = max(peak, self._largest_child)
        return cpu + max(0.0, self._reaped + self._living - others), peak

    def read_command(self, peak: int) -> tuple[float, int]:
        """Give the same for a command, whose largest process had that much. It is not charged for its runner."""
        before, usage = self._reaped, resource.getrusage(resource.RUSAGE_CHILDREN)
        self._reaped = usage.ru_utime + usage.ru_stime
        return self._reaped - before, peak


def _cpu_of_descendants() -> float:
    """Add up the CPU time of the processes that outlive a call, such as those of a pool."""
    if system.LINUX:
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # There are none, which this finds out in a microsecond.
            return 0.0
    return sum(sum(system.cpu_seconds(process.pid)) for process in processes.descendants())
