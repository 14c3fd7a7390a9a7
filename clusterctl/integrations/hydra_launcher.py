"""`python train.py -m hydra/launcher=clusterctl` makes a call of each of a sweep's jobs.

Configs are composed here, as by Hydra's basic launcher, and Hydra's own `run_job` runs each on a worker.

On a host with a copy of the project, absolute paths need care. Those among a call's plain arguments lead into the copy,
but a config is an object, whose paths would not. So they also travel as a list, and the worker puts them back into the
config as they have arrived. Hydra saves that config in the job's folder, where it gets the submitter's paths again.
"""

import functools
import glob
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

import clusterctl

log = logging.getLogger(__name__)

# These keys of `hydra.launcher` are not for `Cluster.options`.
_LAUNCHER_KEYS = ("_target_", "cluster", "workers")
# A job's exception carries its `JobReturn` in this attribute. One of the cluster's own, such as a timeout, has none.
_OUTCOME = "_hydra_job_return"


@dataclass
class _Job:
    """All that a worker needs for one job. Paths in it arrive as the submitter has them."""

    context: HydraContext
    function: TaskFunction
    config: DictConfig
    singletons: Any
    script_names: dict[str, object]


class Multirun:
    """One `--multirun`, whose sweeper may launch many batches of jobs."""

    def __init__(self, context: HydraContext, function: TaskFunction, config: DictConfig) -> None:
        self._context = context
        self._function = function
        self._config = config
        self._needs_running_cluster = bool(config.hydra.launcher.cluster or os.environ.get("CLUSTERCTL_CLUSTER"))

    def launch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        setup_globals()
        _configure_hydra_log(self._context, self._config)
        Path(self._config.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)
        singletons = Singleton.get_state()
        configs = [self._compose(overrides, number) for number, overrides in enumerate(batch, first)]
        # Hydra never says that a sweep is over. So each batch has its own client, whose end reports files that clash.
        with self._open_cluster() as cluster:
            views = [cluster.options(**_options(config)) for config in configs]  # A bad option starts no job.
            log.info(f"Launching {len(batch)} jobs on cluster {cluster.name}")
            handles = []
            for overrides, config, view in zip(batch, configs, views, strict=True):
                log.info(f"\t#{config.hydra.job.num} : {' '.join(filter_overrides(overrides))}")
                job = _Job(self._context, self._function, config, singletons, _script_names(config))
                handles.append(view.submit(hydra_job, job, list(map(os.fsencode, _paths(config)))))
            return [_outcome(handle, config) for handle, config in zip(handles, configs, strict=True)]

    def _compose(self, overrides: Sequence[str], number: int) -> DictConfig:
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = str(number)
            config.hydra.job.num = number
        return config

    def _open_cluster(self) -> clusterctl.Cluster:
        settings = self._config.hydra.launcher
        try:
            cluster = clusterctl.connect(settings.cluster, echo=True)
        except clusterctl.ClusterUnavailable as error:
            if self._needs_running_cluster:
                raise
            log.info(f"Starting a private cluster on this machine: {str(error).splitlines()[0]}")
            return clusterctl.local(settings.workers)
        self._needs_running_cluster = True  # If it goes down, the rest of the sweep must not fall on this machine.
        return cluster


def _options(config: DictConfig) -> dict[str, Any]:
    earlier = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)  # For `${hydra:...}`.
    try:
        settings: Any = OmegaConf.to_container(config.hydra.launcher, resolve=True)
        folder = os.path.join(str(config.hydra.sweep.dir), str(config.hydra.sweep.subdir))
    finally:
        HydraConfig.instance().cfg = earlier
    options = {name: value for name, value in settings.items() if name not in _LAUNCHER_KEYS and value is not None}
    # As an artifact, the job's folder comes home even from outside the project.
    return options | {"artifact": glob.escape(folder).replace("{", "{{").replace("}", "}}")}


def _script_names(config: DictConfig) -> dict[str, object]:
    """Give what the config names as `__main__.NAME`. A worker has only the names that functions mention."""
    named = {value.split(".")[1] for _, _, value in _values(config) if str(value).startswith("__main__.")}
    return {name: value for name, value in vars(sys.modules["__main__"]).items() if name in named}


def _outcome(handle: clusterctl.Handle[tuple[JobReturn, Any]], config: DictConfig) -> JobReturn:
    """A failure is the sweeper's to raise or to put up with."""
    try:
        outcome, value = handle.result()
    except Exception as error:
        bare = JobReturn(overrides=list(config.hydra.overrides.task), status=JobStatus.FAILED)
        outcome = vars(error).pop(_OUTCOME, bare)
        value = error.with_traceback(None)  # Hydra 1.4 then puts the job's own frames there.
    outcome.return_value = value
    return outcome


def _configure_hydra_log(context: HydraContext, config: DictConfig) -> None:
    whitelist = [context.execution_whitelist] if hasattr(context, "execution_whitelist") else []  # Since Hydra 1.4.
    configure_log(config.hydra.hydra_logging, config.hydra.verbose, *whitelist)


# On a worker.


def hydra_job(job: _Job, paths_at_home: list[bytes]) -> tuple[JobReturn, Any]:
    """Run a job, and raise its error so that the cluster knows of it.

    On a host, the config's paths have been led into the copy. As bytes, `paths_at_home` have stayed as they were.
    """
    Singleton.set_state(job.singletons)
    setup_globals()
    vars(sys.modules["__main__"]).update(job.script_names)
    home = dict(zip(_paths(job.config), map(os.fsdecode, paths_at_home), strict=True))
    _move_search_path({old: new for new, old in home.items()})
    home = _folders_at_home(Path(home[job.config.hydra.runtime.cwd])) | home

    @functools.wraps(job.function)
    def function(config: DictConfig) -> Any:
        _move_saved_paths(home)
        try:
            return job.function(config)
        except SystemExit as error:  # The sweeper would raise it, and status 0 would hide the other jobs' failures.
            raise RuntimeError(f"the job called sys.exit({error.code!r}); return from it instead") from error

    _configure_hydra_log(job.context, job.config)
    try:
        outcome = run_job(function, job.config, "hydra.sweep.dir", "hydra.sweep.subdir", job.context)
    finally:
        _configure_hydra_log(job.context, job.config)  # This closes the job's log, since the process lives on.
    _move_paths(outcome.cfg, home)
    _move_paths(outcome.hydra_cfg, home)
    outcome.working_dir = _moved(str(outcome.working_dir), home)
    try:
        return outcome, outcome.return_value
    except Exception as error:
        vars(error)[_OUTCOME] = outcome
        raise
    finally:
        outcome.return_value = None  # It travels beside the outcome, and not twice.


def _folders_at_home(original: Path) -> dict[str, str]:
    """Pair the working folder with the submitter's, and likewise those above it, which `..` may lead to."""
    pairs = zip([Path.cwd(), *Path.cwd().parents], [original, *original.parents[:-1]], strict=False)
    return {str(here): str(home) for here, home in pairs}


def _move_search_path(places: Mapping[str, str]) -> None:
    """A job may call `hydra.compose`, which reads the config's folders again."""
    hydra: Any = GlobalHydra.instance().hydra
    if hydra is None:
        return
    search_path = hydra.config_loader.get_search_path()
    for entry in search_path.get_path():
        scheme, separator, path = entry.path.rpartition("://")
        entry.path = scheme + separator + _moved(path, places)
    hydra.config_loader = type(hydra.config_loader)(search_path)  # The old one remembers where the folders were.


def _move_saved_paths(places: Mapping[str, str]) -> None:
    hydra = HydraConfig.get()
    if hydra.output_subdir is None or all(old == new for old, new in places.items()):
        return
    for name in ("config.yaml", "hydra.yaml"):
        saved = OmegaConf.load(path := Path(hydra.runtime.output_dir, hydra.output_subdir, name))
        _move_paths(saved, places)
        OmegaConf.save(saved, path)


# Paths in a config.


def _values(node: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Give each value with its container and key. Interpolations stay as they are written."""
    plain: Any = OmegaConf.to_container(node)
    for key, value in plain.items() if isinstance(plain, dict) else enumerate(plain):
        if isinstance(value, dict | list):
            yield from _values(node[key])
        else:
            yield node, key, value


def _is_path(value: object) -> bool:
    return isinstance(value, str | PurePath) and os.path.isabs(value)


def _paths(config: DictConfig) -> list[str]:
    return [str(value) for _, _, value in _values(config) if _is_path(value)]


def _move_paths(config: Any, places: Mapping[str, str]) -> None:
    for node, key, value in list(_values(config)):
        if _is_path(value) and (moved := _moved(str(value), places)) != str(value):
            with read_write(node):
                node[key] = type(value)(moved)


def _moved(path: str, places: Mapping[str, str]) -> str:
    """Move a path as the innermost of those places that it lies in has moved."""
    for old in sorted(places, key=len, reverse=True):
        if path == old or path.startswith(f"{old}/"):
            return places[old] + path.removeprefix(old)
    return path
