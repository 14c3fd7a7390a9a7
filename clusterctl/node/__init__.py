"""The node daemon: it runs attempts on one host, and keeps that host's values and copies of projects.

    The daemon      main (real sockets and processes), controller (the head's orders), heartbeat, peers
    An attempt      attempts (its record), slot (its queue), staging (before it runs), logs, activity and masking
                    (while it runs), reporter (its end), cache and views (`--cache`)
    Runners         pool (which live), runner_process (their pipes), leases, mailbox and torchrun (gangs)
    Measuring       monitor, memory, gpus
    Values          store
    The project     directories (which copy a job gets), workspace (the copy), copies and rescan (keeping it in step),
                    versions, tracer and stand_ins (files on demand), code (frozen code), datasets, blocks (fetching)
    Declared files  task_files, checkpoints
    Software        environments, prefix, packages, pythons, variables
    Terminals       terminals, ports, channel

`controller`, `slot`, `pool`, `staging`, `logs`, `reporter` and `mailbox` reach the world only through the objects and
the clock that they are given, so that the simulation can run them.
"""
