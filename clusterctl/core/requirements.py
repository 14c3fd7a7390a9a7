"""What a task needs, as a value that can key a ready queue. `room.py` compares it with what a node has."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from clusterctl.protocol.stored import (
    GpuNeed,
    Options,
    Share,
)


class Requirements(NamedTuple):
    """What a task needs of a node and a worker. Tasks with equal requirements share a ready queue."""

    cpus: int
    gpus: GpuNeed | None
    memory: int
    python: str = ""
    job: int = 0  # Set to give a job queues of its own, because it has a limit or is to get a fair share.
    node: str | None = None
    worker: int | None = None
    among: frozenset[int] | None = None  # The workers on which its per-worker inputs exist.
    devices: tuple[str, ...] = ()  # The GPUs of its resident input's runner.
    avoid: str = ""  # The node on which its last attempt failed.
    ranks: tuple[int | str, ...] = ()  # For a gang, the worker or node of each rank.
    ancestors: tuple[int, ...] = ()  # The tasks whose GPUs and memory it may use.
    resident: bool = False  # It makes or takes a value that lives in a runner.
    borrows: tuple[int, ...] = ()  # The tasks whose resident values it takes, and so whose GPUs it may use.
    places: tuple[str, ...] = ()  # Names and labels, of which its node must have one.
    uses: tuple[Share, ...] = ()

    @classmethod
    def of(cls, options: Options, nodes: Container[str], ranks: Sequence[int | str] = ()) -> "Requirements":
        """Give the requirements that follow from a spec alone, in a cluster that has nodes of those names."""
        gpus, on = options.gpu_need if options.gpu_need.cards else None, options.on
        needs = cls(
            options.cpus, gpus, options.memory, ranks=tuple(ranks), resident=options.resident, uses=tuple(options.uses)
        )
        if not isinstance(on, str):
            return needs._replace(worker=on)
        return needs._replace(node=on) if on in nodes else needs._replace(places=tuple(on.split(",")))

    @property
    def shares(self) -> list[Share]:
        """Give what it uses of each limit, or for a gang what all its ranks do."""
        return [Share(name, amount * (len(self.ranks) or 1)) for name, amount in self.uses]

    @property
    def pin(self) -> int | str | None:
        """Give the worker or else the node that the task must run on, if there is one."""
        return self.node if self.worker is None else self.worker

    @property
    def pins(self) -> Sequence[int | str]:
        """List the task's pin if it has one, or for a gang the pin of each rank."""
        return self.ranks if self.ranks or self.pin is None else [self.pin]
