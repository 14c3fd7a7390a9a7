"""Tasks, their values and their errors, as every process and the journal know them.

What `up` asks for.
"""

from collections.abc import Sequence
from typing import NamedTuple

HEAD = "head"  # The head's name in the ring, and as a place that holds values.

WAITING, RUNNING, DONE, FAILED, CANCELLED = STATES = ("waiting", "running", "done", "failed", "cancelled")

# Kinds of spec that a runner carries out.
CALL = "call"  # A pickled function.
TARGET = "target"  # A function named on the command line.
COMMAND = "command"
DESCRIBE = "describe"  # Import a target and give its signature.
TRIAL = "trial"
# Kinds that the head settles by itself.
PUT = "put"  # The payload is the value.
EACH = "each"  # The payload is a value that each runner builds its own object from.
PACK = "pack"  # Stands for whichever of its inputs belongs to the running worker.
ALIAS = "alias"  # Shares the outcome of an earlier task, whose id is the payload, in digits.

# Forms of value, besides EACH and PACK.
JSON, BYTES, NPY, PICKLE, RESIDENT = "json", "bytes", "npy", "pickle", "resident"


# In a command, this stands for `{%}` until the head has given the task a slot. It is also the code of such a spec.
SLOT_MARK = "\0%"


class Error(NamedTuple):
    kind: str  # raised, exited, crashed, timeout, memory, lost, cancelled, invalid or unavailable
    type: str
    message: str
    source: str = "head"  # Where it arose: task, runner, node, head or client.
    task: int = 0  # The task where it began.
    node: str = ""
    derived: bool = False
    status: int | None = None  # A command's exit status.
    traceback: str = ""
    pickled: bytes = b""


class Value(NamedTuple):
    form: str
    type: str
    size: int
    data: bytes = b""  # A small value itself...
    key: str = ""  # ...or the name of a large one in the stores, or of a resident one in its runner.
    view: bytes = b""  # A small pickle's plain data, as JSON.
    dtype: str = ""
    shape: Sequence[int] | None = None
    preview: str = ""
    python: str = ""  # The minor version that made a pickle.

    @property
    def stored(self) -> bool:
        return bool(self.key) and self.form not in (RESIDENT, EACH)


class Options(NamedTuple):
    retries: int = 0
    timeout: float | None = None
    at_most_once: bool = False
    cpus: int = 1
    gpus: int = 0
    memory: int = 0
    on: str | int | None = None
    priority: int = 0
    stream: str | None = None
    pure: bool = False
    returns: Sequence[str] = ()
    outputs: int | None = None  # None: one output, which is not unpacked.
    resident: bool = False
    fresh: bool = False
    max_parallel: int = 0
    round: int = 0  # Fail-fast: an error cancels the job's other tasks of the same round, unless it is 0.


class Environment(NamedTuple):
    """What a runner is started for. Tasks share a runner only if all of it is equal."""

    folder: str = "/"
    code: str = ""  # The manifest of what is frozen: the project's Python files, or a command's stdin.
    data: str = ""  # The manifest of all its files, if a node was known to need them.
    variables: Sequence[str] = ()  # NAME=VALUE
    path: Sequence[str] = ()  # Goes first on the import path.
    python: str = ""  # The minor version that pickles were made by.
    initializer: bytes = b""
    roots: Sequence[str] = ()  # Further folders of the project.
    sends: Sequence[str] = ()  # Files and folders that belong to it even if it ignores them.


class Spec(NamedTuple):
    """What tasks share. It is stored once, and travels once to each runner."""

    id: int
    kind: str
    name: str
    code: bytes = b""
    environment: Environment = Environment()
    options: Options = Options()
    inputs: Sequence[int] = ()
    ranks: Sequence[int | str] = ()  # The workers or nodes of a gang, an EACH or a PACK, in rank order.
    stateless: bool = False  # Calls cannot change the function, so one copy serves them all.
    files: bool = False  # Its `Invocation`s name files to send or collect.


class Call(NamedTuple):
    """What is a task's own."""

    spec: int
    payload: bytes
    inputs: Sequence[int] = ()
    label: bytes = b""  # JSON for the results table, which only the command line reads.


class File(NamedTuple):
    path: str  # Absolute, on the head's machine.
    key: str
    size: int
    executable: bool = False


class Output(NamedTuple):
    pattern: str
    glob: bool = False
    staged: bool = False  # Written under the attempt's own name, and renamed when that is accepted.


class Invocation(NamedTuple):
    """The payload of a command-line task."""

    argv: Sequence[bytes] = ()  # A NUL stands for the attempt's id.
    arguments: str = ""  # A function's, as JSON.
    outputs: Sequence[Output] = ()
    sends: Sequence[str] = ()  # Files that this task needs, whether or not the project ignores them.


class NodeSpec(NamedTuple):
    """A node that the cluster should have. None leaves an option to its default."""

    name: str
    kind: str  # local, ssh or slurm
    host: str = ""  # What ssh is given, with any `user@`.
    port: int | None = None
    workers: int | None = None
    python: str | None = None
    setup: str | None = None
    requirements: str | None = None  # An absolute path on the head's machine, as is `ssh_config`.
    ssh_config: str | None = None
    slurm: str | None = None  # Options for sbatch.
    store_memory: int | None = None


class Settings(NamedTuple):
    """The cluster's deadlines, in seconds."""

    start_timeout: float = 120.0
    dead_after: float = 10.0
    orphan_timeout: float = 86400.0


STDOUT, STDERR = 1, 2


KEPT = 0  # Among a handle's holders, which are otherwise jobs: it stays until it is removed.


# What can be in a task's history, beyond being submitted and settled. The first three each have their own budget.
ERRED, CRASHED, STRANDED, VALUE_LOST, RECOMPUTED = "erred", "crashed", "stranded", "value lost", "recomputed"


class Event(NamedTuple):
    at: float
    what: str
    node: str = ""
    run: int = 0
    error: Error | None = None


class RequestError(Exception):
    """Ends a chore, and is the answer to the question that began it."""

    def __init__(self, error: Error) -> None:
        super().__init__(error.message)
        self.error = error


def invalid(message: str, type: str = "InvalidRequest") -> RequestError:
    return RequestError(Error("invalid", type, message))


def unavailable(message: str) -> RequestError:
    return RequestError(Error("unavailable", "ClusterUnavailable", message))


class Ok(NamedTuple):
    text: str = ""
