"""The runner: the process in which a node's tasks run, beside the user's code.

It may be in any Python that a job brings, so it needs neither ZeroMQ nor NumPy, and imports the rest only when a task
needs it. It speaks to its node through pipes (`protocol/runner.py`).

    The loop       main, channel (the pipes), leases (quick calls from a client), terminals, tracing (`--cache`)
    Functions      calls, chunks (of a `map`), parameters (from the command line), exceptions
    Commands       commands, blocks (`--pipe`)
    Code           imports, frozen/sitecustomize (the project as it was submitted)
    Files          outputs, openfiles
    For the task   context, metrics (`report`), collectives and windows (gangs)
    Measuring      usage
"""
