"""Hosts as people name them: on the command line, in a hostfile and in their SSH configuration."""

import itertools
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from clusterctl.base.names import parse_labels
from clusterctl.base.text import decode_unicode
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import NodeSpec

# A range larger than this is a typing mistake.
RANGE_HOSTS = 4096
# A node's name is part of file names, which hold 255 bytes.
NAME_LENGTH = 200

# Neither a user nor a host may begin with a dash, so neither can become an option of ssh.
_ADDRESS = re.compile(
    r"""(?:(?P<user>\w[\w.@+\\-]*)@)?
        (?: (?P<bare_ipv6>[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*(?:%[\w.-]+)?)
          | (?: \[(?P<ipv6>[0-9a-f]*:[0-9a-f:.]+(?:%[\w.-]+)?)\] | (?P<host>\w[\w.+-]*) ) (?::(?P<port>[0-9]{1,9}))? )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_RANGE = re.compile(r"\[([0-9,-]+)\]")
_COMMA_BETWEEN_HOSTS = re.compile(r",(?![^\[]*\])")
_QUOTED_OR_COMMENT = re.compile(r"""('[^']*'|"(?:\\.|[^"\\])*"|\\.)|(?<!\S)#.*""")
# These come along unseen when hosts are pasted from a web page, or files are joined.
_INVISIBLE = str.maketrans({"\xa0": " ", "\u200b": None, "\ufeff": None, "\x1a": None})
# MPICH writes `host:4` for four slots. Below 1024, only these numbers are usual as ports of ssh.
_LOW_PORTS = (22, 222, 443)
_OPTIONS = {"slots": "workers", **{name: name for name in ("workers", "python", "setup", "labels", "nice")}}


def parse_hosts(words: Sequence[str], defaults: NodeSpec) -> list[NodeSpec]:
    """Return the nodes that these words name, each with the options of `defaults`."""
    return _named(dict.fromkeys(spec for word in words for spec in _nodes_of(word, defaults)))


def read_hostfile(path: Path, defaults: NodeSpec) -> list[NodeSpec]:
    """Return the nodes that a hostfile names. A line's options override those of `defaults`, but labels add up."""
    seen: dict[tuple[str, int | None], tuple[int, NodeSpec]] = {}
    for number, line in enumerate(_lines(path), 1):
        try:
            for spec in _read_line(line, defaults):
                first, earlier = seen.setdefault((spec.host, spec.port), (number, spec))
                if earlier != spec:
                    raise InvalidRequest(f"{spec.host or 'local'} is also on line {first}, with other options")
        except InvalidRequest as error:
            raise InvalidRequest(f"{path}, line {number}: {error}") from None
    if not seen:
        raise InvalidRequest(f"{path} names no hosts")
    return _named(spec for _, spec in seen.values())


def ssh_config_hosts() -> list[str]:
    """Return the plain `Host` aliases of the user's SSH configuration."""
    return list(dict.fromkeys(_aliases(os.path.expanduser("~/.ssh/config"), set())))


def _lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"cannot read the hostfile {path}: {error.strerror}") from None
    text, _ = decode_unicode(data, "replace")  # A comment may be in any encoding.
    return re.split(r"\r\n?|\n", text.translate(_INVISIBLE))


def _read_line(line: str, defaults: NodeSpec) -> list[NodeSpec]:
    line = _QUOTED_OR_COMMENT.sub(lambda match: match[1] or "", line)
    if "\ufffd" in line or "\0" in line:
        raise InvalidRequest("this is not UTF-8 text")
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise InvalidRequest(str(error).lower()) from None
    if not words:
        return []
    host, *options = words
    for name, number in re.findall(r"(?:^|,)([\w.\[\]-]+):([0-9]{1,4})(?=$|,|:ifhn)", host):
        if 0 < int(number) < 1024 and int(number) not in _LOW_PORTS:
            raise InvalidRequest(
                f"{name}:{number} could be a count of slots, as in an MPICH machinefile, or a port\n"
                f"Write `{name} workers={number}` for the count, or ssh://{name}:{number} for the port."
            )
    if counted := re.fullmatch(r"([0-9]+)/(.+)", host):  # This is GNU parallel's form, in which `:` is this machine.
        host, options = counted[2], [f"workers={counted[1]}", *options]
    return list(_nodes_of("local" if host == ":" else host, _with_options(defaults, options)))


def _with_options(spec: NodeSpec, options: list[str]) -> NodeSpec:
    given: dict[str, str] = {}
    for option in options:
        key, _, value = option.partition("=")
        key = key.lower()
        if key in ("max_slots", "max-slots"):  # This is MPI's limit on oversubscription, which we never do.
            continue
        if key not in _OPTIONS or not value:
            raise InvalidRequest(
                f"{option!r} is not an option with a value\n"
                "Give one host a line, then any of workers=8, nice=10, labels=big, python=PATH "
                "and setup='module load x'."
            )
        if given.setdefault(_OPTIONS[key], value) != value:
            raise InvalidRequest(f"{_OPTIONS[key]} is given twice")
    workers = given.get("workers")
    if workers is not None and not re.fullmatch(r"0*[1-9][0-9]{0,5}", workers):
        raise InvalidRequest(f"workers must be a whole number from 1 up, not {workers!r}")
    nice = given.get("nice")
    if nice is not None and not re.fullmatch(r"1?[0-9]", nice):
        raise InvalidRequest(f"nice must be a whole number from 0 to 19, not {nice!r}")
    if "labels" in given:
        spec = spec._replace(labels=parse_labels([*(spec.labels or ()), given["labels"]], "labels"))
    return spec._replace(
        workers=int(workers) if workers else spec.workers,
        python=given.get("python", spec.python),
        setup=given.get("setup", spec.setup),
        nice=int(nice) if nice else spec.nice,
    )


def _nodes_of(word: str, defaults: NodeSpec) -> Iterator[NodeSpec]:
    """Yield the nodes of one word, still without names."""
    patterns = [pattern for part in _COMMA_BETWEEN_HOSTS.split(word) if (pattern := part.strip())]
    for pattern in patterns or [word]:
        for address in _expand(pattern):
            if address == "local":
                yield defaults._replace(kind="local", host="", port=None, ssh_config=None)
            else:
                host, port = _host_and_port(address)
                yield defaults._replace(kind="ssh", host=host, port=port)


def _expand(pattern: str) -> list[str]:
    """Spell out the ranges in a pattern such as `lab[01-12]`."""
    pieces = _RANGE.split(pattern)
    choices = [_numbers(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > RANGE_HOSTS:
        raise InvalidRequest(f"{pattern} names more than {RANGE_HOSTS} hosts")
    return ["".join(choice) for choice in itertools.product(*choices)]


def _numbers(spans: str) -> list[str]:
    numbers = []
    for span in spans.split(","):
        ends = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", span)
        values = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        if not ends or not values:
            raise InvalidRequest(f"[{spans}] is not a rising range, such as [01-12] or [1,3,5-7]")
        numbers += [str(value).zfill(len(ends[1])) for value in values[: RANGE_HOSTS + 1]]
    return numbers


def _host_and_port(address: str) -> tuple[str, int | None]:
    plain = address.removeprefix("ssh://").removesuffix("/") if address.startswith("ssh://") else address
    match = _ADDRESS.fullmatch(plain)
    if not match or len(plain.encode()) > NAME_LENGTH:
        raise InvalidRequest(f"{address!r} is not a host\nHosts look like lab1, ada@lab1:2222, lab[01-12] or local.")
    host = match["host"] or match["ipv6"] or match["bare_ipv6"]
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", host):
        raise InvalidRequest(f"{address!r} is a number, not a host\nFor a number of workers, use --workers.")
    port = int(match["port"]) if match["port"] else None
    if port is not None and not 0 < port < 65536:
        raise InvalidRequest(f"the port of {address!r} is not between 1 and 65535")
    return f"{match['user']}@{host}" if match["user"] else host, port


def _named(specs: Iterable[NodeSpec]) -> list[NodeSpec]:
    """Name each after its host, adding the user only where that alone tells two apart."""
    plain = [spec._replace(name=_name(spec)) for spec in specs]
    uses = Counter(spec.name for spec in plain)
    named = []
    for spec in plain:
        user = spec.host.rpartition("@")[0]
        named.append(spec._replace(name=f"{user}@{spec.name}") if user and uses[spec.name] > 1 else spec)
    return named


def _name(spec: NodeSpec) -> str:
    if spec.kind == "local":
        return "local1"
    host = spec.host.rpartition("@")[2]
    if spec.port:
        return f"[{host}]:{spec.port}" if ":" in host else f"{host}:{spec.port}"
    return f"{host}:ssh" if re.fullmatch(r"head|last|local[0-9]+", host) else host  # These mean something else.


def _aliases(path: str, visited: set[str]) -> Iterator[str]:
    """Yield the aliases in one file of SSH configuration, and in those that it includes."""
    import glob

    if os.path.realpath(path) in visited:
        return
    visited.add(os.path.realpath(path))
    try:
        text = Path(path).read_text(errors="replace")
    except OSError:
        return
    for keyword, rest in re.findall(r"(?im)^[ \t]*(host|include)[ \t=]+([^#\n]*)", text):
        words = [quoted or bare for quoted, bare in re.findall(r'"([^"]*)"|(\S+)', rest)]
        if keyword.lower() == "host":
            yield from filter(_ADDRESS.fullmatch, words)
            continue
        for word in words:
            for included in sorted(glob.glob(os.path.join(os.path.expanduser("~/.ssh"), os.path.expanduser(word)))):
                yield from _aliases(included, visited)
