"""Adapters for other tools. They use only what is public: `clusterctl.__all__` and the command line.

There are two exceptions, which the import contracts name. The joblib backend reaches into the client, to find an open
cluster and to give one `Parallel` its own initializer and limit. And the client calls `dask`, for `Cluster.get` and to
keep shuffles right in a program that passes the cluster itself as Dask's scheduler.
"""
