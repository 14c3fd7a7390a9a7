"""Everything of the protocol that users' state folders hold, and that later releases must therefore read.

Each type is stored as an array of its fields, so a field is only ever added at the end, with a default, and none is
removed. The other modules of this package hold messages, which may change freely. The record's own rows are in
`core/rows.py`, a command line's request in `sweep/request.py`, and a cluster's configuration in `launch/folders.py`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.ids import job_of

HEAD = "head"  # The head's name in the ring, and as a place that holds values.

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

# A value has one of these forms, or else EACH or PACK. A task that `--cache` has skipped has an ALIAS for its value.
JSON, BYTES, NPY, PICKLE, RESIDENT = "json", "bytes", "npy", "pickle", "resident"


# In a command, this stands for `{%}` until the head has given the task a slot. It is also the code of such a spec.
SLOT_MARK = "\0%"
# These stand for a data set's place, by its name, in an argument and between single quotes in a script.
DATA_MARK, QUOTED_DATA_MARK = "\0@{}\0", "\0${}\0"

# An output has one of these roles.
REQUIRED = ""
INTO = "into"  # Only a request has this one, which becomes a part of each task's `Environment`.
ARTIFACT = "artifact"  # It comes back however the attempt ends, if it is there.
REPORT = "report"  # It is an artifact whose content is also recorded, for the job's JUnit report.
CHECKPOINT = "checkpoint"  # It also comes back while the attempt runs, and goes out again to a later one.

# A file that was listed without being read has this key. It is known by its size and time.
UNREAD = "unread"

# A command's stdin has this path in the tree of its frozen code.
STDIN = "/dev/stdin"

STDOUT, STDERR = 1, 2
# An attempt's attachments are recorded like its output, in these streams. Each piece is a packed `Attachment`.
MATCHED, REPORTED = 3, 4
RAN_WITH = 5  # The pieces of this one are each a packed `RanWith`, and belong to a job's task 0.
METRICS = 6  # Each piece of this one is a packed `Sample`.
BESIDE = 7  # These name the outputs that have landed beside a file of the user's, and belong to a job's task 0.
LANDED = 8  # These name the undeclared files that have come home, each once, and belong to task 0 too.
NAMED = 9  # A piece of this one lists, as `Sighting`s, the files that a task's words named when it began.
KEYED = 10  # A piece of this one is a part of a `Trace`, by which the record also finds it (`protocol/cache.py`).
RERUN = 11  # The path of this attachment says in words why `--cache` did not skip the task.
KEPT = 0  # A handle's holders are jobs, or this, which keeps it until it is removed.
# A task's history holds these events. The first three each have their own budget.
ERRED, CRASHED, STRANDED, VALUE_LOST, RECOMPUTED = "erred", "crashed", "stranded", "value lost", "recomputed"
CHILDREN_CANCELLED = "children cancelled"
MOVED = "moved"  # It was stopped to go on from its checkpoint, which costs it nothing.
ALLOCATION_ENDED = "AllocationEnded"  # The type of the error with which a moved attempt ends.


class Error(NamedTuple):
    """Why a task or a request failed."""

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

    # The scheduler asks only these questions when it decides whether, and at whose cost, to try a task again.

    @property
    def is_cancellation(self) -> bool:
        return self.kind == "cancelled"

    @property
    def is_final(self) -> bool:
        """Say whether another attempt is pointless: the request is wrong, or nobody wants the outcome."""
        return self.kind in ("invalid", "cancelled")

    @property
    def is_out_of_memory(self) -> bool:
        return self.kind == "memory"

    @property
    def has_killed_runner(self) -> bool:
        return self.kind in ("crashed", "timeout", "memory")

    @property
    def is_interruption(self) -> bool:
        """Say whether the attempt was ended from outside, and so tells nothing of how well its node works."""
        return self.kind in ("cancelled", "lost", "timeout")

    @property
    def is_peer_failure(self) -> bool:
        return self.type == "PeerFailed"

    @property
    def is_host_trouble(self) -> bool:
        """Say whether the node could not prepare the attempt, which never started. `host_trouble` makes such errors."""
        return (self.kind, self.type, self.source) == ("unavailable", "ClusterUnavailable", "node")

    @property
    def event(self) -> str:
        """Give the event that it is in a task's history, which also names the budget that a retry comes from."""
        if (self.type, self.source) == (ALLOCATION_ENDED, "node"):
            return MOVED
        return {("crashed", "runner"): CRASHED, ("lost", "node"): STRANDED}.get((self.kind, self.source), ERRED)

    def brief(self) -> "Error":
        return self._replace(traceback="", pickled=b"")


class Value(NamedTuple):
    """The description of one output of a task, with its data if that is small."""

    form: str
    type: str
    size: int
    data: bytes = b""  # A small value itself...
    key: str = ""  # ...or the name of a large one in the stores, or of a resident one in its runner.
    view: bytes = b""  # A small pickle's plain data, as JSON.
    dtype: str = ""
    shape: Sequence[int] | None = None
    preview: str = ""
    python: str = ""  # This minor version made the pickle.

    @property
    def stored(self) -> bool:
        return bool(self.key) and self.form not in (RESIDENT, EACH)


class Card(NamedTuple):
    """One GPU of a node, or one MIG instance."""

    id: str  # CUDA_VISIBLE_DEVICES takes this.
    size: int = 0  # This and the next two are bytes of its memory, or 0 if that is not known.
    used: int = 0
    others: int = 0  # No task that was given the card accounts for this part of what is used.
    load: float = 0.0


# A display server or the driver takes a little of a card. A task that asks for a share overlooks this much of it, and
# one that asks for all of it overlooks anything short of somebody's model.
_OVERLOOKED_BY_SHARE, _OVERLOOKED_BY_WHOLE = 0.05, 0.25
# Shares such as three thirds must fit in spite of their rounding.
_ROUNDING = 1e-6


class GpuNeed(NamedTuple):
    """A task needs this many cards, and of each a share of its memory, which may be given in bytes."""

    cards: int = 0
    share: float = 1.0
    size: int = 0
    optional: bool = False  # On a node without GPUs it needs none.

    def share_of(self, card: Card) -> float:
        """Give the share that it takes of a card. One of unknown size it takes whole."""
        return self.size / card.size if self.size and card.size else self.share

    def free_on(self, card: Card, reserved: float) -> float:
        """Give the share of a card that is left for it, when tasks have reserved that much."""
        others = card.others / card.size if card.size else 0.0
        if not self.size and others <= (_OVERLOOKED_BY_SHARE if self.share < 1 else _OVERLOOKED_BY_WHOLE):
            others = 0.0
        return max(0.0, 1 - reserved - others)

    def fits_on(self, card: Card, reserved: float) -> bool:
        return self.share_of(card) <= self.free_on(card, reserved) + _ROUNDING


class Share(NamedTuple):
    """So much of a limit that all jobs share: what a task uses of it, or all that there is."""

    name: str
    amount: int


class Options(NamedTuple):
    """Where and how a task is run."""

    retries: int = 0
    timeout: float | None = None
    at_most_once: bool = False
    cpus: int = 1
    gpus: float = 0  # A whole number of cards, or a share of one.
    memory: int = 0
    on: str | int | None = None  # A worker's index, or names of nodes and labels with commas between them.
    priority: int = 0
    stream: str | None = None
    pure: bool = False
    returns: Sequence[str] = ()
    outputs: int | None = None  # With None there is one output, which is not unpacked.
    resident: bool = False
    fresh: bool = False
    max_parallel: int = 0
    round: int = 0  # An error cancels the job's other tasks of its round, unless that is 0. `--fail-fast` is 1.
    checkpoint_every: float = 60.0
    gpu_memory: int = 0  # It needs this many bytes of each of its cards.
    torchrun: bool = False  # Each rank takes one card if its node has any, and sees them all.
    ok_statuses: Sequence[int] = ()  # A command that exits with one of these has succeeded too.
    uses: Sequence[Share] = ()
    most_memory: int = 0  # Each kill for memory doubles a task's `memory`, up to this.
    delay: float = 0.0  # This many seconds lie between two starts in its job.
    # Records hold these by position, so a new option goes here, at the end.

    @property
    def gpu_need(self) -> "GpuNeed":
        count = math.ceil(self.gpus) or int(bool(self.gpu_memory or self.torchrun))
        return GpuNeed(count, self.gpus if 0 < self.gpus < 1 else 1.0, self.gpu_memory, self.torchrun)


class Steering(NamedTuple):
    """What a user has changed of a job since its submission. None leaves an option as each task has it."""

    paused: bool = False
    priority: int | None = None
    max_parallel: int | None = None


class Environment(NamedTuple):
    """What a runner is started for. Tasks share a runner only if all of it is equal."""

    folder: str = "/"  # With none, it is the home folder on the node.
    code: str = ""  # This manifest lists what is frozen: the project's Python files, and a command's stdin.
    data: str = ""  # This manifest lists all its files, if a node was known to need them.
    variables: Sequence[str] = ()  # Each is NAME=VALUE.
    path: Sequence[str] = ()  # These go first on the import path.
    python: str = ""  # This minor version made the pickles.
    initializer: bytes = b""
    roots: Sequence[str] = ()  # These are further folders of the project.
    sends: Sequence[str] = ()  # These files and folders belong to it even if it ignores them.
    umask: int | None = None
    software: str = ""  # This blob says which interpreter and packages the tasks need.
    away: bool = False  # Its folder is not on the head's machine, which has only trees of its files.
    submitter: str = ""  # If so, this tells that machine from others with the same paths.
    eager: bool = False  # All files and packages go to a node before its first task.
    into: str = ""  # Its one task has a copy of its own, and all that it writes lands under this folder.
    landed: int = 0  # Its own job's deliveries up to this serial had landed when `data` was taken.
    # The submitter's variables follow as NAME=VALUE, or as a bare name if they are withheld. They are never recorded:
    # the head takes them out, and numbers each set that a job has had.
    inherited: Sequence[str] = ()
    inherited_id: int = 0
    working: str = ""  # The script has gone to this folder, where its calls start. That needs no other runner.


class Output(NamedTuple):
    """A file that a task writes, or a glob of such files."""

    pattern: str
    glob: bool = False
    staged: bool = False  # It is written under the attempt's own name, and renamed when that is accepted.
    role: str = REQUIRED


class Invocation(NamedTuple):
    """The payload of a command-line task. A Python call's payload is a pickle, so its spec has this."""

    argv: Sequence[bytes] = ()  # A NUL stands for the attempt's id.
    arguments: str = ""  # A function's are given as JSON.
    outputs: Sequence[Output] = ()
    sends: Sequence[str] = ()  # The task needs these files, whether or not the project ignores them.
    awaits: Sequence[Output] = ()  # A Python call needs these files as they are when it starts, by absolute paths.
    digest: str = ""  # With --cache, an earlier task that had the same may stand in for it.
    named: Sequence[str] = ()  # Its own words name these paths, which `retry` compares.


class Sighting(NamedTuple):
    """How a path was when a task used it. `data/sightings.py` says which fields count for which use."""

    path: str
    use: str
    kind: str  # With none, there was nothing.
    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0  # The time at home, or 0 if that is not known or cannot tell a later change.
    key: str = ""  # This sums up a file's content or a folder's names.
    link: str = ""
    inode: int = 0  # In a copy it is 0.


class Trace(NamedTuple):
    """All that a task has looked at and written."""

    node: str
    spec: int
    sightings: Sequence[Sighting]  # Any node can check these, which are of the job's folder, data and programs.
    own: str  # The piece with this key has the rest, which are of the node's own files.
    flaw: str = ""  # Why it cannot stand in for another task.


class Fact(NamedTuple):
    """Something that all tasks of a job depend on, such as a variable or a package, known by a keyed hash."""

    name: str
    digest: bytes


class DataSet(NamedTuple):
    """A read-only file or folder on the submitter's machine, which a node stores once for all jobs."""

    name: str
    path: str
    version: int = 0  # A Python client sums up here how the files were, since it may change them between calls.
    tree: str = ""  # A submitter that is away has handed it to the head as this.


class Landed(NamedTuple):
    """A job's deliveries up to this serial have landed on a submitter's machine."""

    job: int
    serial: int


class Spec(NamedTuple):
    """What tasks share. It is stored once, and travels once to each runner."""

    id: int
    kind: str
    name: str
    code: bytes = b""
    environment: Environment = Environment()
    options: Options = Options()
    inputs: Sequence[int] = ()
    ranks: Sequence[int | str] = ()  # A gang, an EACH or a PACK has these workers or nodes, by rank.
    stateless: bool = False  # One copy of the function serves all calls, since it has nothing of its own to change.
    files: bool = False  # It has data sets, or its `Invocation`s name files to send or collect.
    watched: bool = False  # Its tasks have artifacts or a checkpoint, which their node looks after.
    invocation: Invocation = Invocation()
    named: Sequence[str] = ()  # The arguments that all its tasks share name these files.
    data: Sequence[DataSet] = ()
    ancestors: Sequence[int] = ()  # The head copies these from its job's `Parent`.
    secrets: Sequence[str] = ()  # The record has only the names of these variables. A node is sent each as NAME=VALUE.
    terminal: str = ""  # Its attempts read from and write to this terminal of their node.
    # This tree has what was at its tasks' outputs when it was submitted, mostly unread. If the submitter is away, it
    # also has their own files and checkpoints, and the outputs that had landed by then are taken as they were there.
    taken: str = ""
    landed: Sequence[Landed] = ()
    builds_on: Sequence[int] = ()  # Its trees have outputs of these jobs that had yet to land, and so must land first.
    described: int = 0  # The runner that described its function under this random number may serve it.
    compared: Sequence[str] | None = None  # `retry` compares these paths for each task. Format 2 has None.
    facts: Sequence[Fact] = ()  # With --cache, its tasks are traced, and earlier ones count if they had the same.
    takes_cached: bool = False

    @property
    def family(self) -> int:
        """Give the job whose workspaces and runners its tasks use. A spec outside any job gives its negative id."""
        id = self.ancestors[0] if self.ancestors else self.id
        return job_of(id) if id > 0 else id


class Parent(NamedTuple):
    """A job that was opened in a task ends with this attempt at that task. The job's tasks are its children."""

    ancestors: Sequence[int]  # The outermost task comes first, and the parent itself last.
    run: int
    node: str
    priority: int  # Each child's own is added to this.
    python: str  # A child that has the parent's packages needs a node with this version, if one is named.
    above: Sequence[int] = ()  # These tasks may wait for the outermost, whose job they submitted as one of its own.

    @property
    def task(self) -> int:
        return self.ancestors[-1]


class Call(NamedTuple):
    """What is a task's own, as against its spec."""

    spec: int
    payload: bytes
    inputs: Sequence[int] = ()
    label: bytes = b""  # This is JSON for the results table, which only the command line reads.


class File(NamedTuple):
    """One file, link or folder of a tree. Only a file has a key, which names its content."""

    path: str  # It is absolute, on the submitter's machine. In a package, it starts from the environment's prefix.
    key: str
    size: int
    executable: bool = False
    mode: int | None = None  # Frozen code has neither this nor a time.
    modified_ns: int | None = None
    link: str = ""
    blocks: Sequence[str] = ()  # Their keys, if it has more than one.
    changed_ns: int = 0  # One that is unread has this too, unless it was too young for that to tell.

    @property
    def is_folder(self) -> bool:
        return not self.key and not self.link


class Exclusion(NamedTuple):
    """One line of a `.clusterctlignore`, as a regular expression for paths from its folder."""

    folder: str
    pattern: str
    is_negated: bool = False


class Bounds(NamedTuple):
    """Which paths a project's tree stands for, also those that do not exist yet."""

    roots: Sequence[str]
    exclusions: Sequence[Exclusion] = ()
    personal: Sequence[str] = ()  # The home folder or `/`, of which a copy has only the files that lie right in it.


class Change(NamedTuple):
    """What a task has made of one path."""

    path: str
    new: File | None  # With None, it has been deleted.
    origin: File | None = None  # The job's copy began with this.
    earlier: Sequence[File] = ()  # It has sent these versions home since, the latest last.
    node: str = ""
    is_rewritten: bool = False  # The task has made the file anew, so it is no addition to what was there.
    new_folder: str = ""  # The copy has made this folder above it, which is to stay whole if the file clashes.
    partners: Sequence[File] = ()  # The copy has had these versions of the file's database, or of its journal.
    is_appended: bool = False  # The task was seen to append, so equal lines at home are someone else's.
    is_unwatched: bool = False  # Nobody saw how it was opened, so equal lines at home may be the same, or may not.

    @property
    def bases(self) -> list[File]:
        return [self.origin, *self.earlier] if self.origin else list(self.earlier)

    @property
    def is_real(self) -> bool:
        """Say whether anything has changed, since a checkpoint lists its other files too."""
        return not (self.new and self.bases and self.new == self.bases[-1])


class Delivery(NamedTuple):
    """An attempt's output tree: its changes, with all that it takes to land them on any machine."""

    changes: Sequence[Change]
    folder: str  # The job's.
    outputs: Sequence[Output]  # Only what these name may be changed. They are absolute.
    job: int
    whole: str = ""  # The changes list all of this checkpoint, which lands as one.
    is_rescan: bool = False  # Nobody has declared these. One that has only grown is appended to, for its followers.


class Attachment(NamedTuple):
    """A file that an attempt wrote under a glob, or the content of a test report that it wrote."""

    path: str
    content: bytes = b""


class NodeSpec(NamedTuple):
    """A node that the cluster should have. None leaves an option to its default."""

    name: str
    kind: str  # It is local, ssh, slurm or srun.
    host: str = ""  # ssh is given this, with any `user@`.
    port: int | None = None
    workers: int | None = None
    python: str | None = None
    setup: str | None = None
    requirements: str | None = None  # An absolute path on the head's machine, as is `ssh_config`.
    ssh_config: str | None = None
    slurm: str | None = None  # These are options for sbatch.
    store_memory: int | None = None
    manual: bool | None = None  # The head cannot log in to it, so only `up` starts it, from another machine.
    head_address: str | None = None  # Under Slurm, it dials this in place of the name of the head's machine...
    idle_timeout: float | None = None  # ...and gives back its allocation after this long without work.
    labels: Sequence[str] | None = None
    allocation: str | None = None  # srun starts it on its host, as a step of the Slurm job with this id.
    nice: int | None = None  # Its tasks run at this priority.


class Settings(NamedTuple):
    """The cluster's deadlines, in seconds, its order of work and its limits."""

    start_timeout: float = 120.0
    dead_after: float = 10.0
    orphan_timeout: float = 86400.0
    fair: bool = False  # Jobs of equal priority share the workers.
    limits: Sequence[Share] = ()


class Metric(NamedTuple):
    """The latest value that a task has reported under a name."""

    name: str
    value: int | float | bool | str | None


class Sample(NamedTuple):
    """One point on the curves of an attempt's metrics."""

    seconds: float
    metrics: Sequence[Metric]


def progress_in(metrics: Sequence[Metric]) -> float | None:
    """Give the reported progress. Anything under that name but a share of 1 is a metric like any other."""
    for name, value in metrics:
        if name == "progress" and isinstance(value, int | float) and 0 <= value <= 1:
            return float(value)
    return None


class Event(NamedTuple):
    """Something that happened to a task between its submission and its outcome."""

    at: float
    what: str
    node: str = ""
    run: int = 0
    error: Error | None = None
    cpu_seconds: float = 0.0  # The attempt that it is about used this, and that much memory.
    peak_bytes: int = 0
    peak_gpu_bytes: int = 0


class Owner(NamedTuple):
    """A client's process lets a head on the same machine notice its end before its silence would."""

    pid: int
    started: float
    machine: int = 0  # Release 0.1.0 left this out, since its clients were always on the head's machine.


class Ending(NamedTuple):
    """What the head does when a job is over."""

    words: Sequence[str] = ()  # It runs clusterctl with these words and the job's id...
    script: str = ""  # ...and then this, in that folder and with those variables.
    folder: str = ""
    variables: Sequence[str] = ()


class Notice(NamedTuple):
    """Something that happened to a node or to the head."""

    at: float
    subject: str
    text: str


class Machine(NamedTuple):
    """A node's process, and what it has to offer."""

    pid: int
    python: str
    workers: int
    memory: int
    unused: Sequence[str]  # Format 1 listed its GPUs here.
    address: str
    cards: Sequence[Card] | None = ()  # With None, it is still looking for its GPUs.


# A job's interpreter and packages.

# A job has its submitter's packages and minor version of Python, or the very same version, or only its requirements.
USUAL, SYNC, NO_SYNC = "", "sync", "no-sync"


class Platform(NamedTuple):
    """A platform is all that decides which binaries a Python can load."""

    implementation: str
    minor: int
    abi_flags: str
    machine: str
    libc: str  # This is glibc, musl or macos.
    release: str  # The version of the libc, or of macOS.

    def __str__(self) -> str:
        return f"Python 3.{self.minor}{self.abi_flags} on {self.machine} with {self.libc} {self.release}"


class Interpreter(NamedTuple):
    """What a Python says of itself."""

    executable: str
    version: str
    platform: Platform
    prefix: str
    base_prefix: str
    base_executable: str
    stdlib: str
    path: Sequence[str]  # Its import path, without the standard library.


class Pin(NamedTuple):
    """An installed distribution, by its normalised name."""

    name: str
    version: str


class Need(NamedTuple):
    """Format 2 listed what a job's code was seen to import. Nothing reads that any more."""

    distribution: str
    module: str = ""
    program: str = ""
    required: bool = False


class Landmark(NamedTuple):
    """A node that finds the same at this path has the submitter's very folder, as it was."""

    path: str
    inode: int
    changed_ns: int


class Recipe(NamedTuple):
    """A job's environment as its submitter has it. It holds no index and no credentials."""

    interpreter: Interpreter
    installed: Sequence[Pin]
    unused_modules: Sequence[str] = ()
    unused_needs: Sequence[Need] = ()
    mode: str = USUAL
    requirements: str = ""  # The path of a file...
    requirements_digest: str = ""  # ...and this sums up its content.
    pickles: bool = False  # The job's calls need the submitter's minor version.
    program: str = ""  # A command finds Python under this name. A function's recipe has none.
    program_folders: Sequence[str] = ()  # These folders of the PATH are the user's own.
    landmarks: Sequence[Landmark] = ()
    has_sources: bool = False  # It imports from folders besides those of its packages, as an editable install does.
    lock: str = ""  # This file of the project says which builds another platform gets.


class Survey(NamedTuple):
    """What a node has, as far as one recipe cares. Nodes with equal surveys get the same build."""

    platform: Platform
    version: str
    unused: Sequence[Need] = ()
    installed: Sequence[Pin] = ()  # The job is to have these of the node's own packages.
    libraries: Sequence[str] = ()  # It has these of the shared libraries that a Python needs.
    is_in_place: bool = False  # It can use the submitter's environment where that lies.
    keeps_python: bool = False  # The user has chosen its interpreter, or has given that requirements.
    is_home: bool = False  # It is on the submitter's machine, and so has the programs.


class Package(NamedTuple):
    """A distribution, a program or a part of a Python."""

    name: str
    version: str
    key: str  # Its tree. There is none while it lies unread on the shelf of the head's machine.
    size: int
    identity: str = ""  # Any other tree that has the same will do as well.
    list_size: int = -1  # The block that lists the tree has this size.
    shelved: str = ""  # It has this name on the shelf.
    requires: Sequence[str] = ()  # The packages of these names travel with it.
    prefixed: Sequence[str] = ()  # conda has written the path of its environment into these files.
    origin: File | None = None  # A program of the user's own is this file at home.


class CopiedFolder(NamedTuple):
    """A folder of the submitter's, and where its copy is, from the prefix of the job's environment."""

    home: str
    folder: str


class Build(NamedTuple):
    """A build is what the nodes of one survey are given."""

    survey: Survey
    packages: Sequence[Package]
    python: str = ""  # The packages include a Python of this version.
    unused: bool = False
    notices: Sequence[str] = ()
    places: Sequence[CopiedFolder] = ()
    foreign: Sequence[str] = ()  # The programs that would have these paths in it cannot run on such a node.


class Software(NamedTuple):
    """A spec's environment names a blob with this: a recipe, and its builds for the nodes that were there."""

    recipe: Recipe
    builds: Sequence[Build] = ()
    in_place: Sequence[str] = ()  # These nodes saw the submitter's very environment, and so have no build.


class RanWith(NamedTuple):
    """The Python, packages and variables that a job had on one node."""

    node: str
    python: str
    executable: str  # It is empty for a Python that was sent.
    sent: Sequence[Pin]
    own: Sequence[Pin]  # The job has these from the node's own installation.
    followed: Sequence[str] = ()  # These of the submitter's variables went there, and those did not.
    withheld: Sequence[str] = ()
