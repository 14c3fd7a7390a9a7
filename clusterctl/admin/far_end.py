"""The far end: it runs on the head's machine for a client that is elsewhere, and does what needs the state folder."""

import json
from typing import Any

from clusterctl.admin import lifecycle
from clusterctl.client.address import HeadAddress
from clusterctl.errors import ClusterError
from clusterctl.launch import daemons
from clusterctl.launch.folders import ANSWER_MARK, ClusterFolder, OtherRelease
from clusterctl.protocol.codec import PROTOCOL, pack


def describe(folder: ClusterFolder) -> dict[str, Any]:
    """Give the cluster's configuration, without its keys."""
    config = folder.config_or_blank()._replace(passes=())
    return {"config": pack(config).hex(), "entry": str(folder.entry)}


def start(folder: ClusterFolder) -> dict[str, Any]:
    with folder.locked():
        lifecycle.ensure_head(folder)
    return describe(folder)


def revive(folder: ClusterFolder) -> dict[str, Any]:
    """Say where the head's socket is. A cluster that is down gets a head that only reads its record, for a while."""
    folder.check_here()
    folder.check_release()
    with folder.locked():
        config = folder.config()
        if not folder.head() and config.members:
            raise folder.absence()
        if not folder.head() or config.protocol != PROTOCOL:
            daemons.start_head(folder, config, daemons.READER)
    return daemons.location(folder.config())


def down(folder: ClusterFolder, *flags: str) -> dict[str, Any]:
    warnings: list[str] = []
    was_up = lifecycle.take_down(folder, discard="discard" in flags, force="force" in flags, warn=warnings.append)
    return {"was_up": was_up, "warnings": warnings}


def main(name: str, verb: str, *arguments: str) -> None:
    folder = ClusterFolder.named(name)
    try:
        verbs = {"describe": describe, "start": start, "locate": revive, "revive": revive}
        answer = down(folder, *arguments) if verb == "down" else verbs[verb](folder)
    except (ClusterError, OSError) as error:
        resumable = folder.exists() and HeadAddress(folder).is_resumable() and not isinstance(error, OtherRelease)
        answer = {"error": str(error), "resumable": resumable, "restarting": bool(folder.watchdog())}
    print(f"\n{ANSWER_MARK}{json.dumps(answer)}")
