"""The joblib backend "clusterctl", which users register with `import clusterctl.joblib`.

with joblib.parallel_config(backend="clusterctl"):                   # An open `local()`, else the running one, or...
with joblib.parallel_config(backend="clusterctl", cluster=cluster):  # ...a `Cluster`, or the name of one.
"""

import operator
from collections.abc import Callable
from typing import Any

try:
    from joblib import ParallelBackendBase, register_parallel_backend
    from joblib.parallel import AutoBatchingMixin
except ImportError:
    raise ImportError("clusterctl.joblib needs joblib: install clusterctl[joblib]") from None

from clusterctl import Cluster, Handle, connect
from clusterctl.executor.pickling import initializer_for
from clusterctl.executor.session import open_sessions

_connected: dict[str | None, Cluster] = {}  # Each lasts as long as the program, so its runners stay warm.


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs joblib's batches as calls on a cluster."""

    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, cluster: Cluster | str | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        if cluster is None and (own := [session for session in open_sessions() if session.private]):
            cluster = Cluster(own[-1])
        if not isinstance(cluster, Cluster):
            if cluster not in _connected or _connected[cluster]._session.job.connection.lost:
                _connected[cluster] = connect(cluster)
            cluster = _connected[cluster]
        self._cluster = cluster
        self._options = cluster._options
        self._initializer = b""
        self._unfinished: set[Handle[Any]] = set()

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # Joblib would take 1 to mean this process, even where the one worker is on another machine.
        return max(self._cluster._max_workers + 1 + (n_jobs or -1), 2)

    def configure(self, n_jobs: int | None = -1, parallel: object = None, **settings: Any) -> int:
        self.parallel = parallel
        cluster, count = self._cluster, self.effective_n_jobs(n_jobs)
        limit = count if count < cluster._max_workers else 0
        self._options = cluster._options._replace(max_parallel=limit)
        settings = self.backend_kwargs | settings
        steps = [(settings["initializer"], tuple(settings.get("initargs", ())))] if settings.get("initializer") else []
        self._initializer = initializer_for(steps, cluster._session.call_maker.lent)
        return count

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], object] | None = None) -> Handle[Any]:
        call_maker = self._cluster._open().call_maker
        [handle] = call_maker.call(
            operator.call, (func,), {}, self._options, initializer=self._initializer, around=self._cluster._around
        )
        self._unfinished.add(handle)
        handle.add_done_callback(self._unfinished.discard)
        if callback:
            handle.add_done_callback(callback)
        return handle

    def retrieve_result_callback(self, out: Handle[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._cluster.cancel(self._unfinished.copy())

    def terminate(self) -> None:
        self.reset_batch_stats()


register_parallel_backend("clusterctl", _Backend)
