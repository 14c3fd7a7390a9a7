"""The `why` command."""

from clusterctl.cli.clients import open_client
from clusterctl.cli.shared_flags import AnyId, ClusterName, Json
from clusterctl.cli.views import terminal
from clusterctl.cli.views.explanations import explain
from clusterctl.client.fields import error_json


def why(id: AnyId = "last", cluster: ClusterName = None, json: Json = False) -> None:
    """Explain why a job, task or node is waiting, failed, ran again or was dropped.

    $ clusterctl why
    $ clusterctl why lab3
    """
    with open_client(cluster) as client:
        name, state, lines, error = explain(client, id)
    if json:
        terminal.print_json({"id": name, "state": state, "why": "\n".join(lines), "error": error_json(error)})
    else:
        print(terminal.harmless("\n".join(lines)))
