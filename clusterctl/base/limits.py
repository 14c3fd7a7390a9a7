"""Every limit that users can meet or that two processes must agree on, with its unit and reason."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# A value this small costs less to send with its task's outcome than to store and fetch.
INLINE_BYTES = 64 * KIB
# Larger encrypted frames hold up the heartbeat while libzmq copies them.
CHUNK_BYTES = MIB
# This is the most that one peer can make another hold for a single turn's messages.
MESSAGE_BYTES = GIB
# Unfinished calls past this size block `submit`, so that a fast producer cannot exhaust the head.
QUEUE_BYTES = 128 * MIB
# A node stops reading its tasks' output while the head has yet to confirm this much.
UNCONFIRMED_BYTES = 8 * MIB
# Rendering a larger Python value as JSON too would slow down clients that never look at it from the shell.
VIEW_BYTES = MIB
# A client keeps this many functions ready that refer to a list, dict or set, which may be large.
LARGE_FUNCTIONS_KEPT = 8
# Each `submit` looks for changes within a module's arrays and containers, up to this size of each.
WATCHED_ARRAY_BYTES = 4 * MIB
SETTING_ITEMS = 100_000

# Both keep a mistyped sweep from filling memory or disk before it is noticed.
TASKS_PER_JOB = 10_000_000
CELL_BYTES = MIB
# What is piped in or unpacked has no size beforehand, and may have no end.
STREAM_BYTES = GIB
# A handle's id has room for this many.
OUTPUTS_PER_TASK = 1024
# Calls are journalled, and loaded into the head, at most this many and this much at a time.
BATCH_CALLS = 1000
BATCH_BYTES = MIB

# This much of a project goes to a host ahead of its tasks. Its largest files wait until a task opens them.
PROJECT_BYTES = 500 * MIB
PROJECT_FILES = 50_000
# Each name costs a submission some microseconds, and a host an inode.
PROJECT_NAMES = 200_000
# The head and each host keep this much of project files, for jobs that may come.
CACHE_BYTES = 2 * GIB
# The submitter and each host keep this much of packages, which is a few environments with CUDA's libraries.
PACKAGES_BYTES = 16 * GIB
# clusterctl itself runs under Python 3.11 and later.
OLDEST_MINOR = 11

# A data set travels in blocks of this size, so a change costs this much at least.
BLOCK_BYTES = 4 * MIB
# A host keeps a data set that no job has used for this long, unless it needs the room.
DATA_SECONDS = 7 * 86400.0
# A larger test report is left out of the record.
REPORT_BYTES = 32 * MIB

# The record stops growing while this much of its disk is free, which is enough to cancel and remove jobs.
RESERVE_BYTES = 2 * MIB
# A shorter secret would be masked wherever its letters happen to occur.
SECRET_CHARACTERS = 4
# An attempt has at most this many metrics, and a name or a text is cut to this length.
METRICS_PER_ATTEMPT = 50
METRIC_CHARACTERS = 100

HEARTBEAT_SECONDS = 0.5
# A daemon looks at its deadlines this often.
TICKS_PER_HEARTBEAT = 5
TICK_SECONDS = HEARTBEAT_SECONDS / TICKS_PER_HEARTBEAT
# A node is suspect after four missed heartbeats.
SUSPECT_SECONDS = 2.0
# A node that does not acknowledge the token within this time is passed over, and the head asks it directly.
ACKNOWLEDGE_SECONDS = 0.45
# This is time enough to type `up` after a head crashed.
RECONNECT_SECONDS = 60.0
# A runner that is asked to exit has this long to close files, call exit handlers and wait for its threads.
EXIT_SECONDS = 10.0
# A call that is interrupted has this long to end, before its runner is killed with the values that live there.
INTERRUPT_SECONDS = 2.0
# A process has this long between SIGTERM and SIGKILL.
KILL_GRACE_SECONDS = 2.0

# A task gets this many attempts when its runner dies under it, and as many again when its node does.
CRASH_ATTEMPTS = 3
# A node is quarantined when this many tasks in a row fail on it and then succeed elsewhere.
QUARANTINE_STRIKES = 5
# A node that could not stage a job is tried again after this long.
TROUBLE_SECONDS = 60.0

# Each task that waits for its children keeps a process. A worker with this many takes only tasks that are deeper.
PARENTS_PER_WORKER = 4
# Recursion with no end would otherwise use up the hosts' memory, a process at a time.
NESTING_DEPTH = 100

# A worker is sent this much short work in advance, which hides the round trip to the head.
PREFETCH_SECONDS = 0.05
PREFETCH_TASKS = 1000
PREFETCH_BYTES = MIB
# A chunk of a `map` is meant to take a tenth of this. Past this, it ends with the call that it is in.
CHUNK_SECONDS = 0.05
# A call's arguments and its result may each be this large under a lease. Larger ones are quicker through a file.
LEASED_BYTES = 3 * MIB
# A leased runner gives back the rest of a batch that has taken this long.
LEASED_BATCH_SECONDS = 0.05
# A worker gives back what has not started after this long, because the estimate was wrong.
TAKE_BACK_SECONDS = 0.1
