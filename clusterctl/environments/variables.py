"""Which of a submitter's variables follow a job to a host.

A node on the submitter's machine gets them all. A host gets them less two kinds: those that describe the machine or the
login, and those whose name or form marks a credential. A variable that stays behind travels as its bare name, so that
the node can say what a task lacked. Whether a path in a value means anything there, only the host can tell
(`node/variables.py`).
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from clusterctl.base.processes import PACKAGE
from clusterctl.protocol.stored import DATA_MARK, DataSet

# This variable lists the names of those whose value is a path of the submitter's machine.
PATHS = "CLUSTERCTL_PATHS"
# This one has the submitter's time zone, if no TZ does.
SYSTEM_ZONE = "CLUSTERCTL_ZONE"
# `--setup` finds the variables that it was started with here, as `env` prints them.
BEFORE_SETUP = "CLUSTERCTL_BEFORE_SETUP"
# A shell changes these at every step, and each task has its own.
SET_BY_SHELLS = {"_", "PWD", "OLDPWD", "SHLVL"}
LOCALE = re.compile(r"LANG|LANGUAGE|LC_\w+|TZ")

_LOCAL_TIME = "/etc/localtime"
_OF_THE_MACHINE = re.compile(
    r"""
    HOME | USER | USERNAME | LOGNAME | SHELL | MAIL | HOST | HOSTNAME | HOSTTYPE | OSTYPE | MACHTYPE
    | TMPDIR | TMP | TEMP | PYTHONHOME | (SLURM|SLURMD|PBS|LSB|SGE|PMI|PMIX|OMPI_COMM)_\w+
    | (SSH|XDG|DBUS|GPG|SUDO|SYSTEMD|WSL|PYENV|KUBERNETES)_\w* | KRB5\w* | INVOCATION_ID | JOURNAL_STREAM | DOCKER_HOST
    | TERM | TERM_\w+ | TERMINFO\w* | COLORTERM | LC_TERMINAL\w* | TMUX\w* | STY | WINDOWID | SESSION_MANAGER
    | DISPLAY | WAYLAND_DISPLAY | XAUTHORITY | DESKTOP_SESSION | (GNOME|KDE|VSCODE|ITERM|KITTY|DYLD|XPC)_\w+ | __CF\w+
    | (CUDA|NVIDIA|ROCR)_\w+ | HIP_VISIBLE_DEVICES | GPU_DEVICE_ORDINAL | (NCCL|GLOO)_SOCKET_IFNAME | NCCL_IB_HCA
    | (?i:(http|https|ftp|all|no|socks|rsync|grpc|npm_config\w*)_proxy)
    | _*LMOD_\w+ | _*MODULE(PATH|SHOME|S_)\w* | LOADEDMODULES | _LMFILES_ | _ModuleTable\w+
    | BASH_FUNC_(_?module\w*|ml)%%
    """,
    re.VERBOSE,
)
# Each of these must be a whole word of the name, or its end. TOKENIZERS_PARALLELISM and GIT_AUTHOR_NAME are settings.
_CREDENTIAL_NAME = re.compile(
    r"""
    (TOKEN | SECRETS? | PASS(WORD|WD|PHRASE) | CREDENTIALS? | (API|ACCESS|PRIVATE|SECRET)_?KEYS? | SSHPASS) (_|$)
    | (^|_) (KEY | PASS | PWD | CREDS | AUTH | AUTHORIZATION | COOKIE | JWT | PAT | DSN | WEBHOOK) (_|$)
    """,
    re.VERBOSE | re.IGNORECASE,
)
_CREDENTIAL_FORM = re.compile(
    r"""
    ://([^/\s:@]*:[^/\s@]+|[^/\s@]{16,})@ | -----BEGIN[ A-Z]*PRIVATE\ KEY | hooks\.slack\.com/
    | \b(gh[pousr]_|github_pat_|glpat-|hf_|sk-|sk_live_|xox[abprs]-|pypi-|AKIA|ASIA|AIza)(?=[\w-]*[A-Z0-9])[\w-]{16,}
    | \beyJ[\w-]+\.eyJ | \bBearer\ \S{8} | (?i:(password|passwd|pwd|token|secret|api_?key|accountkey|\bsig)=[^\s$"']{4})
    """,
    re.VERBOSE,
)
# make's jobserver is a pipe that no task has. The same descriptors would be something else there.
_JOBSERVER = re.compile(r" ?--jobserver-(auth|fds)=\S*")
_MERE_SETTING = re.compile(r"[0-9]{0,3}|true|false|yes|no|on|off", re.IGNORECASE)


def is_of_the_machine(name: str) -> bool:
    return bool(_OF_THE_MACHINE.fullmatch(name))


def is_credential(name: str, value: str) -> bool:
    if _CREDENTIAL_FORM.search(value):
        return True
    is_function = name.startswith("BASH_FUNC_")
    return bool(_CREDENTIAL_NAME.search(name)) and not is_function and not _MERE_SETTING.fullmatch(value)


def for_hosts(inherited: Iterable[str]) -> tuple[str, ...]:
    """Leave only the names of the variables that stay on the submitter's machine."""
    parts = ((entry, *entry.partition("=")[::2]) for entry in inherited)
    return tuple(
        name if name != PATHS and (is_of_the_machine(name) or is_credential(name, value)) else entry
        for entry, name, value in parts
    )


def values_in(entries: Iterable[str]) -> dict[str, str]:
    """Read those of the entries that are NAME=VALUE."""
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def entries_of(variables: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(f"{name}={value}" for name, value in sorted(variables.items()))


def following(is_away: bool, clean: bool = False) -> tuple[str, ...]:
    """Give this process's variables for a job. A head that `is_away` is on a host. A `clean` job has only the PATH."""
    own = {name: value for name, value in os.environ.items() if name not in SET_BY_SHELLS}
    own = {name: value for name, value in own.items() if name and not name.startswith("CLUSTERCTL_")}
    if "PYTHONPATH" in own:  # In a task it leads to that job's frozen code.
        entries = own.pop("PYTHONPATH").split(os.pathsep)
        if entries := [entry for entry in entries if not entry.startswith(PACKAGE)]:
            own["PYTHONPATH"] = os.pathsep.join(entries)
    for name in {"MAKEFLAGS", "MFLAGS", "CARGO_MAKEFLAGS"}.intersection(own):
        own[name] = _JOBSERVER.sub("", own[name])
    own.setdefault("PATH", os.defpath)
    if clean:
        return (f"PATH={own.pop('PATH')}", *sorted(own))
    own[PATHS] = " ".join(sorted(name for name, value in own.items() if value[:1] == "/" and os.path.lexists(value)))
    if "TZ" not in own:
        own[SYSTEM_ZONE] = _system_zone()
    return for_hosts(entries_of(own)) if is_away else entries_of(own)


def _system_zone() -> str:
    """Give a value for TZ that means this machine's time zone: its name, or else the rule that ends its file."""
    if name := os.path.realpath(_LOCAL_TIME).partition("/zoneinfo")[2].partition("/")[2]:
        return name
    try:
        with open(_LOCAL_TIME, "rb") as file:
            return file.read().split(b"\n")[-2].decode(errors="replace")
    except (OSError, IndexError):
        return "UTC0"


def with_data_places(entries: Sequence[str], data: Sequence[DataSet], places: Sequence[str] = ()) -> Sequence[str]:
    """Fill in the data sets that `--env` has named. Without `places`, they are where the submitter has them."""
    for each, place in zip(data, places or [each.path for each in data], strict=True):
        entries = tuple(entry.replace(DATA_MARK.format(each.name), place) for entry in entries)
    return entries
