"""The core makes the head's decisions about tasks and nodes, and has no socket, clock, thread or file.

Other packages use only `scheduler`, which is its door, and `rows`, which is the plain data that passes through.

    What it holds    model (jobs, tasks, workers and nodes), task_states, state (the shared tables), values
    A task's way     jobs, paging, readiness, queues, placement, assignments, outcomes
    What fits where  requirements, room, gpus, shared_limits, streaks
    Features         chains, gangs, leases, nesting, steering, streams
    Nodes            membership, heartbeat
    Answers          view, reasons (why a task waits)

A waiting task can be held back in three places: by its job or its inputs in `Scheduler._consider`, by other tasks in
`Readiness.queue`, and by limits in `placement`. A new hold needs a sentence in `reasons`. One that keeps a task out of
the ready queues must also put it back on `State.agenda` when it ends.
"""
