"""Nodes on the machines of a Slurm allocation that the user has already, as inside `sbatch -N4`.

Each is one step of that job. Its `srun` runs detached on the head's machine and stands for the node there: it outlives
a head, and exits when the node does. The node's folder is on the disk that the machines share.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Collection, Iterable, Sequence

from clusterctl.base.files import size_of, tail
from clusterctl.launch import slurm
from clusterctl.launch.folders import JOB_STARTED, STOP_SECONDS
from clusterctl.launch.hosts import parse_hosts
from clusterctl.launch.launcher import HeadAccess, LaunchError, LaunchStep
from clusterctl.launch.local import LocalLauncher
from clusterctl.protocol.stored import NodeSpec

# Slurm numbers steps from 0, and gives the batch script and the shell of `salloc` ids from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# A node learns from these how much memory it has. srun does not set them.
_MEMORY = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_MEM_PER_GPU")


def allocated_nodes(given: NodeSpec) -> list[NodeSpec]:
    """Give a node for each machine of the allocation that this process is in, if that has several.

    A process that srun has started gets none, since it may be one of many that would each take all the machines.
    """
    job, machines = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NODELIST")
    step = os.environ.get("SLURM_STEP_ID", "")
    if not (job and machines) or (step.isdigit() and int(step) < _FIRST_SPECIAL_STEP):
        return []
    hosts = parse_hosts([machines], given)
    return [host._replace(kind="srun", allocation=job) for host in hosts] if len(hosts) > 1 else []


def ended_allocations(members: Iterable[NodeSpec]) -> set[str]:
    """Give the ids of those of the nodes' allocations that are over, as far as Slurm will say."""
    others = {member.allocation for member in members} - {os.environ.get("SLURM_JOB_ID")}
    return set(filter(slurm.has_ended, filter(None, others)))


def renewed(members: Sequence[NodeSpec], ended: Collection[str]) -> list[NodeSpec]:
    """Replace the nodes of allocations that are over by those of the present one, or else by this machine."""
    stale = [member for member in members if member.allocation in ended]
    kept = {member.name: member for member in members if member not in stale}
    if not stale:
        return list(members)
    labels = {member.name: member.labels for member in stale}
    here = stale[0]._replace(name="local1", kind="local", host="", allocation=None)
    fresh = [member._replace(labels=labels.get(member.name)) for member in allocated_nodes(here) or [here]]
    return [*kept.values(), *(member for member in fresh if member.name not in kept)]


def step_command(spec: NodeSpec) -> list[str]:
    """Give the words that run a command on a node's machine, with all that the allocation has there."""
    where = f"--jobid={spec.allocation}", f"--nodelist={spec.host}", "--nodes=1", "--ntasks=1", "--chdir=/"
    # With --overlap, the user's own steps can still start beside it.
    return ["srun", *where, "--whole", "--overlap", "--cpu-bind=none", "--mpi=none", "--job-name=clusterctl"]


class SrunLauncher(LocalLauncher):
    """Watches a node's srun as it would a local node."""

    def attach(self, attachment: HeadAccess) -> None:
        self._interrupted.clear()
        step = LaunchStep(attachment.progress, self._interrupted)
        step.begin("starting the node through srun")
        with step.reporting():
            if attachment.replace:
                self._end_step()
            memory = [f"export {name}={shlex.quote(os.environ[name])}" for name in _MEMORY if name in os.environ]
            # The node writes its log itself, so that its last lines do not depend on a step that is being cancelled.
            first = [f"exec >>{shlex.quote(str(self.folder.log))} 2>&1", *memory]
            script = slurm.write_script(self.spec, self.folder, "$SLURM_JOB_ID.$SLURM_STEP_ID", first)
            self._log_start = size_of(self.folder.log)
            config = slurm.node_config(self.spec, self.folder, attachment)
            command = [*step_command(self.spec), *(["bash", "-l"] if self.spec.setup else ["sh"]), str(script)]
            self._child = self.folder.ensure(config, attachment.replace, command, slurm.variables()) or self._child

    def stop(self) -> None:
        self._end_step()
        super().stop()
        slurm.remove_cache(self.folder)

    def _end_step(self) -> None:
        """Let the node clear up its machine. When srun itself is told to end, it kills the node outright."""
        srun = self.folder.running()
        if srun and (started := re.fullmatch(rf"([0-9.]+) {JOB_STARTED}", tail(self.folder.allocation))):
            with contextlib.suppress(LaunchError):
                # Without --ctld, scancel asks the step's machine itself, which may deny that it has the job.
                slurm.run_tool(LaunchStep(), "scancel", "--ctld", "--signal=TERM", started[1])
                srun.wait(STOP_SECONDS)
