"""Changes to the order of work while it runs: pausing a job, or giving it another priority or limit."""

from clusterctl.core.model import Job
from clusterctl.core.queues import ReadyQueues
from clusterctl.core.state import State
from clusterctl.protocol.answers import invalid
from clusterctl.protocol.client import Steer
from clusterctl.protocol.stored import Settings, Steering


class JobSteering:
    """A change applies to the tasks that wait. Those that are running, or were sent ahead of it, go on."""

    def __init__(self, state: State, queues: ReadyQueues) -> None:
        self._state = state
        self._queues = queues

    def on_steer(self, steer: Steer) -> None:
        job = self._state.active.get(steer.job)
        if job is None:
            raise invalid(f"job {steer.job} has finished")
        changes = {name: new for name in Steering._fields if (new := getattr(steer, name)) is not None}
        job.steering = job.steering._replace(**changes)
        job.save()
        self._requeue(job)

    def on_settings(self, settings: Settings) -> None:
        before, self._state.settings = self._state.settings, settings
        self._state.limits.sizes = dict(settings.limits)
        if settings.fair != before.fair:
            for job in self._state.active.values():
                self._requeue(job)

    def _requeue(self, job: Job) -> None:
        state = self._state
        self._queues.withdraw(job)
        groups = {group: group.head_start for group in state.groups.values() if group.job is job}
        for group in groups:
            group.steer(state.settings.fair)
        for task in state.tasks_of(job.id):
            task.reorder(task.group.head_start - groups[task.group])
        state.agenda += job.held_tasks
        job.held_tasks = []
