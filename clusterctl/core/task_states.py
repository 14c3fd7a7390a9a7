"""A task's states, and the only moves between them. `Task.move` refuses any other.

                             ┌──────────────── its value was lost ────────────────┐
                             ▼                                                    │
     submitted ────────▶  waiting ◀──▶ sent ahead ──▶ running ────────────────▶ done
                           │ ▲ └────────────┼──────────▶ │ │ │                    failed
                           │ └── retried ───┼────────────┘ │ └──▶ parked ───────▶ cancelled
                           ▼                ▼              ▼        │              ▲
                       withdrawn ◀──▶  retracting ──▶  stopping ◀───┘              │
                           └───────────────────────────────┴───────────────────────┘

| State      | Meaning                                                            | Users see |
| waiting    | It needs an input or a worker                                      | waiting   |
| sent ahead | It is queued on a worker, behind a running task                    | waiting   |
| retracting | It was sent ahead, and its node has been told to give it up        | waiting   |
| withdrawn  | It is to end with its `stop_error`, unless a node still runs it    | waiting   |
| running    | It has started                                                     | running   |
| stopping   | It has started, and is to end with its `stop_error`                | running   |
| parked     | It is a rank that has ended, and waits for the rest of its gang    | running   |

Beyond the diagram, a waiting task can be settled without running, and a gang's ranks wait again if it is retried.
"""

from clusterctl.protocol.stored import CANCELLED, DONE, FAILED, RUNNING, STATES, WAITING

SENT_AHEAD, RETRACTING, STOPPING, WITHDRAWN, PARKED = "sent ahead", "retracting", "stopping", "withdrawn", "parked"

MOVES = {
    WAITING: {SENT_AHEAD, RUNNING, WITHDRAWN, DONE, FAILED, CANCELLED},  # It is done at once if it needs no runner.
    SENT_AHEAD: {RUNNING, RETRACTING, WAITING},
    RETRACTING: {STOPPING, WITHDRAWN},
    WITHDRAWN: {RETRACTING, STOPPING, FAILED, CANCELLED},
    RUNNING: {STOPPING, PARKED, WAITING, DONE, FAILED, CANCELLED},
    STOPPING: {WAITING, DONE, FAILED, CANCELLED},  # It waits again only if its whole gang is retried.
    PARKED: {STOPPING, WAITING, DONE, FAILED, CANCELLED},
    DONE: {WAITING},  # Its value was lost with a node.
    FAILED: set(),
    CANCELLED: set(),
}
PUBLIC = {
    **{state: state for state in STATES},
    **dict.fromkeys((SENT_AHEAD, RETRACTING, WITHDRAWN), WAITING),
    **dict.fromkeys((STOPPING, PARKED), RUNNING),
}
# Every task moves several times, so one look-up both checks a move and says how it changes the job's counts.
PUBLIC_MOVES = {old: {new: (PUBLIC[old], PUBLIC[new]) for new in MOVES[old]} for old in MOVES}
UNSTARTED = frozenset(state for state in MOVES if PUBLIC[state] == WAITING)
STARTED = frozenset(state for state in MOVES if PUBLIC[state] == RUNNING)
UNSETTLED = UNSTARTED | STARTED
UNPLACED = frozenset((WAITING, WITHDRAWN))
# The state that a task moves to when it is told to stop. A task in any other state ignores the order.
STOPPED = {WAITING: WITHDRAWN, SENT_AHEAD: RETRACTING, RUNNING: STOPPING, PARKED: STOPPING}
