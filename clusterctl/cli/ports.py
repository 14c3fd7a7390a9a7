"""The `--port` option of `submit`, `run`, `retry` and `wait`. Only a command that has it imports the rest."""

import contextlib
import re
from collections.abc import Sequence
from typing import Annotated

from clusterctl.cli.declaring import control_option
from clusterctl.client.api import Client
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.terminal import Port

Ports = Annotated[
    list[str] | None,
    control_option("--port [LOCAL:]PORT", "Reach the task's server at this port here, while this command runs."),
]


def parse_ports(typed: Sequence[str] | None) -> list[Port]:
    ports = list(dict.fromkeys(map(_port, typed or ())))
    for port in ports:
        others = [other for other in ports if other != port]
        if any(other.local == port.local for other in others):
            raise InvalidRequest(f"--port: {port.local} here can lead to only one port")
        if port.local != port.remote and any(other.remote == port.local for other in others):
            problem = f"a task on this machine would need port {port.local} for itself"
            raise InvalidRequest(f"--port {port.local}:{port.remote}: {problem}\nChoose another for this end.")
    return ports


def free_ports(typed: Sequence[str] | None, *, detach: bool = False) -> list[Port]:
    """Give the ports of a new job. One that is taken is refused now, before any node is started or file is sent."""
    ports = parse_ports(typed)
    if ports and detach:
        problem = "--port lasts only while the command runs, so it excludes --detach"
        raise InvalidRequest(f"{problem}\nGive it to `clusterctl wait` instead.")
    for port in ports:
        from clusterctl.interactive.ports import listen

        listen(port).close()
    return ports


def forwarded(client: Client, job: int, ports: Sequence[Port]) -> contextlib.AbstractContextManager[None]:
    if not ports:
        return contextlib.nullcontext()
    from clusterctl.interactive.ports import forwarding

    return forwarding(client, job, ports)


def _port(text: str) -> Port:
    found = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text)
    if found and all(0 < int(number) < 65536 for number in found.groups() if number):
        return Port(int(found[1] or found[2]), int(found[2]))
    raise InvalidRequest(f"--port {text}: a port is a number from 1 to 65535\nWrite it like 6006, or 16006:6006.")
