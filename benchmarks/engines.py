"""Clusterctl and its peers behind one interface, each with two workers and its default settings."""

from benchmarks import tools

WORKERS = 2
RECORDED = "clusterctl after up"


class Futures:
    handles = True  # Whether values can stay on the workers.

    def gather(self, futures):
        return [future.result() for future in futures]

    def result(self, future):
        return future.result()

    def wait(self, future):
        """Until the value is computed, without asking for it."""
        future.exception()

    def submitter(self, function):
        return lambda *args: self.executor.submit(function, *args)

    def close(self):
        self.executor.shutdown()


class Clusterctl(Futures):
    module = "clusterctl.executor.cluster"  # The package itself would put off its imports until `local()`.

    def __init__(self):
        import clusterctl

        self.executor = clusterctl.local(WORKERS)


class Recorded(Clusterctl):
    """A cluster that `up` starts records every call, which a private one need not."""

    def __init__(self):
        import clusterctl

        tools.clusterctl("up", "-n", WORKERS)
        self.executor = clusterctl.connect()

    def close(self):
        super().close()
        tools.clusterctl("down", "--discard")


class ProcessPool(Futures):
    module = "concurrent.futures"
    handles = False

    def __init__(self):
        from concurrent.futures import ProcessPoolExecutor

        self.executor = ProcessPoolExecutor(WORKERS)


class Dask(Futures):
    module = "distributed"

    def __init__(self):
        from distributed import Client

        self.executor = Client(n_workers=WORKERS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)

    def submitter(self, function):
        return lambda *args: self.executor.submit(function, *args, pure=False)

    def gather(self, futures):
        return self.executor.gather(futures)


class Ray:
    module = "ray"
    handles = True

    def __init__(self):
        import ray

        ray.init(num_cpus=WORKERS, include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
        self.gather = self.result = ray.get
        self.submitter = lambda function: ray.remote(function).remote
        self.wait = lambda reference: ray.wait([reference], fetch_local=False)
        self.close = ray.shutdown


ENGINES = {"clusterctl": Clusterctl, RECORDED: Recorded, "ProcessPoolExecutor": ProcessPool, "Ray": Ray, "Dask": Dask}
