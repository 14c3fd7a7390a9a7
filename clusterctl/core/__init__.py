"""The core makes the head's decisions about tasks and nodes, and has no socket, clock, thread or file.

Other packages use only `scheduler`, which is its door, and `rows`, which is the plain data that passes through.

    What it holds    model (jobs, tasks, workers and nodes), task_states, state (the shared tables), values
    A task's way     jobs, paging, readiness, queues, placement, assignments, outcomes
    What fits where  requirements, room, gpus, shared_limits, streaks
    Features         chains, gangs, leases, nesting, steering, streams
    Nodes            membership, heartbeat
    Answers          view, reasons (why a task waits)
"""
