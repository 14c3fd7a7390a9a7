"""The client of a command, which tells the user on stderr what holds it up."""

from clusterctl.cli.views import terminal
from clusterctl.client.address import HeadAddress
from clusterctl.client.api import Client


def open_client(cluster: str | None, *, patient: bool = False) -> Client:
    """If `patient`, a head that has crashed is waited for."""
    return Client(HeadAddress.named(cluster), terminal.notice, patient)
