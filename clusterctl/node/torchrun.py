"""The variables by which a rank of a `--torchrun` job is recognised as one of torchrun's.

They are the same for all ranks. Those that place a rank in its gang come from `runner/commands.py`.
"""

from clusterctl.environments.variables import entries_of, values_in
from clusterctl.node.pool import RunnerKey
from clusterctl.protocol.ids import job_of
from clusterctl.protocol.node import Attempt

# In a Slurm job these describe the node, so each rank would be task 0. Some releases of Lightning believe them first.
_SLURM_TASK = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID")


def with_variables(key: RunnerKey, attempt: Attempt, retries: int) -> RunnerKey:
    """Add them to a runner's key, where the job's own win. As under torchrun, a restart gets a new process."""
    launch = key.setting.launch
    own = {name: value for name, value in values_in(launch.variables).items() if name not in _SLURM_TASK}
    variables = (
        f"TORCHELASTIC_RUN_ID={job_of(attempt.task)}",
        f"TORCHELASTIC_RESTART_COUNT={attempt.attempt - 1}",
        f"TORCHELASTIC_MAX_RESTARTS={retries}",
        "TORCHELASTIC_USE_AGENT_STORE=False",  # There is no agent, so rank 0 has to serve the store.
        "TORCHELASTIC_ERROR_FILE=",  # A recorded error then goes to the rank's log.
        f"TORCH_NCCL_ASYNC_ERROR_HANDLING={own.get('TORCH_NCCL_ASYNC_ERROR_HANDLING', '1')}",
    )
    return key._replace(
        environment=key.environment._replace(variables=(*variables, *key.environment.variables)),
        setting=key.setting._replace(launch=launch._replace(variables=entries_of(own))),
    )
