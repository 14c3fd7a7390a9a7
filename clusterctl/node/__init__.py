"""The node daemon runs attempts on one host, and keeps that host's values and copies of projects.

The logic in `controller`, `slot`, `pool`, `staging` and `mailbox` does no I/O and is given its clock, so that the
simulation can run it. The other modules connect it to sockets, processes and disks.
"""
