"""The Python interface: `Cluster`, its handles, and how a call is pickled and sent.

    Cluster.submit ─▶ CallMaker ─────────▶ ClientJob ──▶ the head ──▶ a node ──▶ a runner
      (cluster)        (calls, pickling,    (job)  └───▶ a leased runner (leases, ledger)
                        large_arguments)      │
                                              ▼
                                            Handle (handles)

A `session` ties one client's parts together, and ends them. On top of single calls stand `mapping` (chunks),
`residents` (actors and generators) and `gradients`. `nesting` is for a client inside a task.

Users see `Cluster`, `Handle`, `PerWorker` and `Actor`, so whatever in those is not for users has an underscore, even if
this package's other modules use it. Nothing outside the package may, but for the joblib backend.
"""
