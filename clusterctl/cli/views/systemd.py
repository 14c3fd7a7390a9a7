"""The systemd user unit that brings a cluster up after a reboot."""

import json
import os
import sys
from collections.abc import Sequence

_PASSED_ON = ("PATH", "CLUSTERCTL_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME")
_UNIT = """\
# Save this as ~/.config/systemd/user/clusterctl-{name}.service, and then run:
#   systemctl --user enable --now clusterctl-{name}
#   loginctl enable-linger
[Unit]
Description=clusterctl cluster {name}

[Service]
Type=oneshot
RemainAfterExit=yes
# Otherwise one task that runs out of memory would stop the head and all other tasks.
OOMPolicy=continue
WorkingDirectory={folder}
Environment={variables}
ExecStart={command}
Restart=on-failure
RestartSec=30

[Install]
WantedBy=default.target"""


def unit(name: str, words: Sequence[str]) -> str:
    """Give the unit that runs `clusterctl` with those words. It has no ExecStop, since `down` would cancel the jobs."""
    command = [_quoted(word).replace("$", "$$") for word in (sys.executable, "-P", "-m", "clusterctl", *words)]
    variables = [_quoted(f"{each}={os.environ[each]}") for each in _PASSED_ON if each in os.environ]
    folder = os.getcwd().replace("%", "%%")
    return _UNIT.format(name=name, folder=folder, variables=" ".join(variables), command=" ".join(command))


def _quoted(word: str) -> str:
    """systemd reads JSON's escapes, and would expand a lone percent sign."""
    return json.dumps(word, ensure_ascii=False).replace("%", "%%")
