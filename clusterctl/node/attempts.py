"""A node's record of one attempt, from its assignment until the head has recorded its end."""

from collections.abc import Sequence

from clusterctl.node.activity import AttemptActivity
from clusterctl.node.copies import AttemptDeclarations, FileIO
from clusterctl.node.directories import JobDirectory
from clusterctl.node.environments import JobEnvironment
from clusterctl.node.masking import Masker
from clusterctl.node.pool import RunnerHandle
from clusterctl.node.task_files import TaskFiles
from clusterctl.protocol.cache import Touched
from clusterctl.protocol.leases import IDLE, STOP
from clusterctl.protocol.node import Assign, Attempt, Done, HeldAttempt, Input
from clusterctl.protocol.runner import Collect, Distrust
from clusterctl.protocol.stored import Error, Spec

# An attempt that lacks inputs or files is STAGING while they are brought. One that lacks none stays UNSTAGED.
UNSTAGED, STAGING, STAGED = range(3)


class LocalAttempt:
    """An attempt on its node. Fields that few attempts change have their defaults on the class, for speed."""

    stage = UNSTAGED
    aside = False  # It waits for its children, and is to give up its slot.
    is_moving = False  # It is being stopped, to go on from its checkpoint on another node.
    after_parents = False  # It waits for what its ancestors have written on other nodes.
    aborted: Error | None = None  # The head has given this reason to stop it, by `grace_ends` at the latest.
    grace_ends = 0.0
    interruption: Error | None = None  # Its call was interrupted for this reason. At `kill_at` its runner is killed.
    kill_at = 0.0
    leftover: int | None = None  # Under a memory limit: the bytes in its runner that are not its own.
    printed_parts = 0
    reserved: Sequence[str] = ()  # The keys of the values that it has begun to store.
    last_words = b""
    files: TaskFiles | None = None
    checkpoint = ""  # The real path of the checkpoint that it is using.
    generation = 0  # It starts only in a copy that has its job's files as they were by then.
    waited: float | None = None  # The seconds that its runner had waited for files before it began.
    data_places: Sequence[str] = ()
    outputs: Sequence[Collect] = ()
    activity: AttemptActivity | None = None
    masker: Masker | None = None
    runner: RunnerHandle | None = None  # Only a lease notes this.
    doubt: Error | None = None  # The answers that a lease has yet to pass on may be wrong, for this reason.
    touched: Touched | None = None
    cached_task = 0  # The earlier task whose result `--cache` lets it reuse.
    token = IDLE  # Its lease's token at the last tick, or `STOP` once the node has claimed it.
    outcome: Done | None = None  # Kept only if it has a terminal.

    def __init__(
        self, message: Attempt, assign: Assign, spec: Spec, directory: JobDirectory, environment: JobEnvironment
    ) -> None:
        self.id = message.id
        self.task = message.task
        self.message = message
        self.assign = assign
        self.spec = spec
        self.directory = directory
        self.environment = environment
        if spec.secrets:
            self.masker = Masker(spec.secrets)

    def observed(self) -> AttemptActivity:
        """Give its activity, which is made on first use."""
        self.activity = self.activity or AttemptActivity(self.masker.text if self.masker else str)
        return self.activity

    def task_files(self, io: FileIO) -> TaskFiles:
        """Give its declared files. From the first use on, rescans of its copy leave its outputs to it."""
        if self.files is None:
            self.files = TaskFiles(io, self.spec, self.message, self.directory)
            if self.directory.copy and self.files.outputs:
                self.directory.copy.declared[self.id] = AttemptDeclarations(self.files.outputs)
        return self.files

    def release_checkpoint(self) -> None:
        if self.files:
            self.files.close()
        if self.directory.workspace and self.checkpoint:
            self.directory.workspace.note_released(self.checkpoint)
            self.checkpoint = ""

    def release_files(self) -> None:
        """Release its checkpoint, and its claim on its outputs."""
        self.release_checkpoint()
        if self.directory.copy:
            self.directory.copy.declared.pop(self.id, None)

    @property
    def is_lease(self) -> bool:
        return bool(self.assign.lease) and self.token != STOP

    def distrust(self, error: Error) -> None:
        """Keep a lease's answers from counting, also those that its runner has kept for calls that come again."""
        self.doubt = error
        if self.runner:
            self.runner.order(Distrust(error))

    def as_held(self) -> HeldAttempt:
        """Describe it for a greeting."""
        message, assign = self.message, self.assign
        return HeldAttempt(self.id, self.task, message.attempt, assign.worker, assign.gpus, message.after, self.aside)

    def self_contained(self) -> bool:
        """Return whether all that it needs has come with it."""
        inputs = self.message.inputs
        return not self.spec.files and not (inputs and any(each.value.key for each in inputs))

    def lacking(self) -> dict[str, Input]:
        """Return, by key, the large inputs that have not been found on this node."""
        return {each.value.key: each for each in self.message.inputs if each.value.stored and not each.path}
