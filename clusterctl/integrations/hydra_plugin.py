"""Hydra takes launchers only from the package `hydra_plugins`, so the wheel also has this file there.

Every Hydra program imports it at its start, so it imports clusterctl only for a sweep that uses it. An editable install
gets a copy: install again after changing it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class ClusterctlLauncherConf:
    """The keys of `hydra.launcher`. Those after `workers` go to `Cluster.options`, which checks them."""

    _target_: str = "hydra_plugins.clusterctl_launcher.ClusterctlLauncher"
    cluster: str | None = None
    workers: int | None = None
    cpus: Any = None
    memory: Any = None
    gpus: Any = None
    gpu_memory: Any = None
    on: Any = None
    uses: Any = None
    priority: Any = None
    retries: Any = None
    timeout: Any = None
    at_most_once: bool | None = None
    env: dict[str, Any] = field(default_factory=dict)
    clean_env: bool | None = None
    send: Any = None
    eager: bool | None = None
    sync: bool | None = None
    requirements: str | None = None


class ClusterctlLauncher(Launcher):
    def __init__(self, **_: object) -> None:
        """The options are read from each job's own config instead, so that they may depend on what is swept."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from clusterctl.integrations.hydra_launcher import Multirun

        self._multirun = Multirun(hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._multirun.launch(job_overrides, initial_job_idx)


ConfigStore.instance().store("clusterctl", ClusterctlLauncherConf, group="hydra/launcher", provider="clusterctl")
