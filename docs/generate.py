"""Write docs/cli.md and completions/ from the commands themselves: `python docs/generate.py`."""

import re
from pathlib import Path

from clusterctl.cli import completion
from clusterctl.cli.app import COMMANDS, SECTIONS, load
from clusterctl.cli.parsing import Command, describe

ROOT = Path(__file__).parent.parent
SCRIPTS = {"bash": "clusterctl.bash", "zsh": "_clusterctl", "fish": "clusterctl.fish"}

PAGE = """\
# Command reference

<!-- Written by `python docs/generate.py` from each command's help. -->

{contents}

Stdout carries data only; progress, notices and errors go to stderr. With `--json`, a fatal error is a last line
`{{"error": {{...}}}}` on stdout. A time is like `90`, `1.5s`, `20m`, `1h30m` or `2d`, and a size like `512M` or `2GiB`.

These options may be repeated: `--each`, `--grid`, `--out`, `--artifact`, `--junit-from`, `--data`, `--send`, `--env`,
`--secret`, `--after`, `--hosts`, and `exec`'s `--on`. A second `--checkpoint` is refused, and any other keeps its
last value.

## Exit status

| Status | Meaning |
| --- | --- |
| 0 | Every task succeeded and every output arrived. For `status`: healthy. |
| 1 | A task failed or was cancelled. A job of one command passes on that command's status. For `status`: degraded. |
| 2 | Bad usage or input, or an unknown id. Nothing ran. |
| 124 | The one task timed out, or `wait --timeout` ran out. |
| 125 | There is no such cluster, or the cluster or SSH failed. |
| 130, 143 | SIGINT, SIGTERM. `submit` and `run` cancel their job; `wait` and `logs -f` only stop watching. |
| 141 | Whatever read stdout closed it. |

## Environment

| Variable | Meaning |
| --- | --- |
| `CLUSTERCTL_CLUSTER` | The cluster to use when there is no `--cluster`. By default `default`. |
| `CLUSTERCTL_HOME` | Where state lives. By default `$XDG_STATE_HOME/clusterctl`, or `~/.local/state/clusterctl`. |
| `NO_COLOR` | Turns colour off on a terminal. Elsewhere there is none. |

## Shell completion

Tab completes commands, options, cluster and node names, job, task and handle ids, hosts from `~/.ssh/config`, and the
functions of `file.py:` without importing it. Install the script from `completions/`, or have it printed:

```sh
mkdir -p ~/.local/share/bash-completion/completions ~/.zfunc ~/.config/fish/completions
clusterctl --completion bash > ~/.local/share/bash-completion/completions/clusterctl
clusterctl --completion zsh > ~/.zfunc/_clusterctl    # with fpath+=~/.zfunc before compinit
clusterctl --completion fish > ~/.config/fish/completions/clusterctl.fish
```

{commands}
"""


def escaped(text: str) -> str:
    """Escape the text so that Markdown leaves it as it is, apart from code between backticks."""
    pieces = text.split("`")
    pieces[::2] = [re.sub(r"[*<$~]", r"\\\g<0>", piece) for piece in pieces[::2]]
    return "`".join(pieces).replace("|", "\\|")


def section(command: Command) -> str:
    usage, paragraphs, terms, examples = describe(command)
    blocks = [f"## {command.name}", f"`{usage}`", *map(escaped, paragraphs), "\n".join(["```sh", *examples, "```"])]
    for heading, rows in terms.items():
        if rows:
            lines = [f"| {escaped(f'`{term}`')} | {escaped(meaning)} |" for term, meaning in rows]
            blocks.append("\n".join([f"| {heading} | |", "| --- | --- |", *lines]))
    return "\n\n".join(blocks)


def generated() -> dict[Path, str]:
    """Return the text that each generated file should have."""
    commands = [load(name) for name in COMMANDS]
    contents = [
        f"- {heading}: {', '.join(f'[{name}](#{name})' for name in names)}" for heading, names in SECTIONS.items()
    ]
    reference = PAGE.format(contents="\n".join(contents), commands="\n\n".join(map(section, commands)))
    scripts = {ROOT / "completions" / name: completion.script(shell, commands) for shell, name in SCRIPTS.items()}
    return {ROOT / "docs/cli.md": reference, **scripts}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
