"""These are tasks, their values and errors, and nodes, as every process and the record know them.

All of them are stored formats, so a field is only ever added at the end, with a default.
"""

from collections.abc import Sequence
from typing import NamedTuple

HEAD = "head"  # This is the head's name in the ring, and as a place that holds values.

WAITING, RUNNING, DONE, FAILED, CANCELLED = STATES = ("waiting", "running", "done", "failed", "cancelled")

# A runner carries out these kinds of spec.
CALL = "call"  # The code is a pickled function.
TARGET = "target"  # The code names a function, as the command line did.
COMMAND = "command"
DESCRIBE = "describe"  # Import a target and give its signature.
TRIAL = "trial"
# The head settles these kinds by itself.
PUT = "put"  # The payload is the value.
EACH = "each"  # The payload is a value that each runner builds its own object from.
PACK = "pack"  # It stands for whichever of its inputs belongs to the running worker.
ALIAS = "alias"  # It shares the outcome of an earlier task, whose id is the payload, in digits.

# A value has one of these forms, or else EACH or PACK.
JSON, BYTES, NPY, PICKLE, RESIDENT = "json", "bytes", "npy", "pickle", "resident"


# In a command, this stands for `{%}` until the head has given the task a slot. It is also the code of such a spec.
SLOT_MARK = "\0%"


STDOUT, STDERR = 1, 2
KEPT = 0  # A handle's holders are jobs, or this, which keeps it until it is removed.
# A task's history holds these events. The first three each have their own budget.
ERRED, CRASHED, STRANDED, VALUE_LOST, RECOMPUTED = "erred", "crashed", "stranded", "value lost", "recomputed"


class Error(NamedTuple):
    """This says why a task or a request failed."""

    kind: str  # It is raised, exited, crashed, timeout, memory, lost, cancelled, invalid or unavailable
    type: str
    message: str
    source: str = "head"  # It arose in a task, runner, node, head or client.
    task: int = 0  # It began in this task.
    node: str = ""
    derived: bool = False
    status: int | None = None  # A command exited with this.
    traceback: str = ""
    pickled: bytes = b""


class Value(NamedTuple):
    """This describes one output of a task, and holds its data if that is small."""

    form: str
    type: str
    size: int
    data: bytes = b""  # This is a small value itself...
    key: str = ""  # ...or the name of a large one in the stores, or of a resident one in its runner.
    view: bytes = b""  # This is a small pickle's plain data, as JSON.
    dtype: str = ""
    shape: Sequence[int] | None = None
    preview: str = ""
    python: str = ""  # This minor version made the pickle.

    @property
    def stored(self) -> bool:
        return bool(self.key) and self.form not in (RESIDENT, EACH)


class Options(NamedTuple):
    """These say where and how a task is run."""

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
    outputs: int | None = None  # With None there is one output, which is not unpacked.
    resident: bool = False
    fresh: bool = False
    max_parallel: int = 0
    round: int = 0  # An error cancels the job's other tasks of the same round, unless it is 0.


class Environment(NamedTuple):
    """A runner is started for one of these. Tasks share a runner only if all of it is equal."""

    folder: str = "/"
    code: str = ""  # This manifest lists what is frozen: the project's Python files, or a command's stdin.
    data: str = ""  # This manifest lists all its files, if a node was known to need them.
    variables: Sequence[str] = ()  # Each is NAME=VALUE.
    path: Sequence[str] = ()  # These go first on the import path.
    python: str = ""  # This minor version made the pickles.
    initializer: bytes = b""
    roots: Sequence[str] = ()  # These are further folders of the project.
    sends: Sequence[str] = ()  # These files and folders belong to it even if it ignores them.


class Spec(NamedTuple):
    """This is what tasks share. It is stored once, and travels once to each runner."""

    id: int
    kind: str
    name: str
    code: bytes = b""
    environment: Environment = Environment()
    options: Options = Options()
    inputs: Sequence[int] = ()
    ranks: Sequence[int | str] = ()  # A gang, an EACH or a PACK has these workers or nodes, by rank.
    stateless: bool = False  # Calls cannot change the function, so one copy serves them all.
    files: bool = False  # Its `Invocation`s name files to send or collect.


class Call(NamedTuple):
    """This is what is a task's own."""

    spec: int
    payload: bytes
    inputs: Sequence[int] = ()
    label: bytes = b""  # This is JSON for the results table, which only the command line reads.


class File(NamedTuple):
    """This is one file of a snapshot or of a task's outputs."""

    path: str  # It is absolute, on the head's machine.
    key: str
    size: int
    executable: bool = False


class FileStamp(NamedTuple):
    """This says how a file looked when it had the content with that key."""

    name: str  # This is a digest of its path...
    stamp: str  # ...and this is one of its size, times and inode.
    key: str = ""


class Output(NamedTuple):
    """A task must write the file, or the files, that this names."""

    pattern: str
    glob: bool = False
    staged: bool = False  # It is written under the attempt's own name, and renamed when that is accepted.


class Invocation(NamedTuple):
    """This is the payload of a command-line task."""

    argv: Sequence[bytes] = ()  # A NUL stands for the attempt's id.
    arguments: str = ""  # A function's are given as JSON.
    outputs: Sequence[Output] = ()
    sends: Sequence[str] = ()  # The task needs these files, whether or not the project ignores them.


class NodeSpec(NamedTuple):
    """This is a node that the cluster should have. None leaves an option to its default."""

    name: str
    kind: str  # It is local, ssh or slurm
    host: str = ""  # ssh is given this, with any `user@`.
    port: int | None = None
    workers: int | None = None
    python: str | None = None
    setup: str | None = None
    requirements: str | None = None  # This is an absolute path on the head's machine, as is `ssh_config`.
    ssh_config: str | None = None
    slurm: str | None = None  # These are options for sbatch.
    store_memory: int | None = None


class Settings(NamedTuple):
    """These are the cluster's deadlines, in seconds."""

    start_timeout: float = 120.0
    dead_after: float = 10.0
    orphan_timeout: float = 86400.0


class Event(NamedTuple):
    """This is something that happened to a task between its submission and its outcome."""

    at: float
    what: str
    node: str = ""
    run: int = 0
    error: Error | None = None


class RequestError(Exception):
    """This ends the work on a question, and its error is the answer."""

    def __init__(self, error: Error) -> None:
        super().__init__(error.message)
        self.error = error


def invalid(message: str, type: str = "InvalidRequest") -> RequestError:
    return RequestError(Error("invalid", type, message))


def unavailable(message: str) -> RequestError:
    return RequestError(Error("unavailable", "ClusterUnavailable", message))


class Ok(NamedTuple):
    """This answers a question that needs nothing more, or one text."""

    text: str = ""
