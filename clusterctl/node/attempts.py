"""A node knows this of each attempt that it has been given."""

from collections.abc import Sequence

from clusterctl.node.activity import AttemptActivity
from clusterctl.node.directories import JobDirectory
from clusterctl.node.environments import JobEnvironment
from clusterctl.node.masking import Masker
from clusterctl.node.task_files import TaskFiles
from clusterctl.node.tracer import Tracer
from clusterctl.protocol.cache import Touched
from clusterctl.protocol.leases import IDLE, STOP
from clusterctl.protocol.node import Assign, Attempt, Done, HeldAttempt, Input
from clusterctl.protocol.runner import Collect
from clusterctl.protocol.stored import Error, Spec

# An attempt that lacks inputs or files is STAGING while they are brought. One that lacks none stays UNSTAGED.
UNSTAGED, STAGING, STAGED = range(3)


class LocalAttempt:
    """This is an attempt on its node. Fields that few attempts change have their defaults on the class, for speed."""

    stage = UNSTAGED
    aside = is_moving = after_parents = False
    aborted: Error | None = None  # The head has given this reason to stop it, by `grace_ends` at the latest.
    grace_ends = 0.0
    interruption: Error | None = None  # Its call was interrupted for this reason. At `kill_at` its runner is killed.
    kill_at = 0.0
    leftover: int | None = None  # Once it has started with a memory limit, this much in its runner is not its own.
    printed_parts = 0
    reserved: Sequence[str] = ()  # These are the keys of the values that it has begun to store.
    last_words = b""
    files: TaskFiles | None = None
    checkpoint = ""  # It is using the one at this real path.
    generation = 0  # It starts only in a copy that has its job's files as they were by then.
    waited: float | None = None  # Its runner had waited so long for files when it began.
    data_places: Sequence[str] = ()
    outputs: Sequence[Collect] = ()
    activity: AttemptActivity | None = None
    masker: Masker | None = None
    tracer: Tracer | None = None  # Only a lease notes its runner's.
    touched: Touched | None = None
    stand_in = 0  # `--cache` has found that this earlier task does for it.
    token = IDLE  # Its lease had this one at the last tick, or has `STOP` once it has been claimed.
    outcome: Done | None = None  # Only one that has a terminal keeps this.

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
        self.activity = self.activity or AttemptActivity(self.masker.text if self.masker else str)
        return self.activity

    @property
    def is_lease(self) -> bool:
        return bool(self.assign.lease) and self.token != STOP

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
