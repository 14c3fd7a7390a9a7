"""What `up` asks for."""

from typing import NamedTuple


class Member(NamedTuple):
    """A node that the cluster should have. None leaves an option to its default."""

    name: str
    kind: str  # local, ssh or slurm
    host: str = ""  # What ssh is given, with any `user@`.
    port: int | None = None
    workers: int | None = None
    python: str | None = None
    setup: str | None = None
    requirements: str | None = None  # An absolute path on the head's machine, as is `ssh_config`.
    ssh_config: str | None = None
    slurm: str | None = None  # Options for sbatch.
    store_memory: int | None = None


class Settings(NamedTuple):
    """The cluster's deadlines, in seconds."""

    start_timeout: float = 120.0
    dead_after: float = 10.0
    orphan_timeout: float = 86400.0
