"""A cluster's state folder on the head's machine, and each node's folder on its own host.

`$CLUSTERCTL_HOME/clusters/NAME/`, by default under `~/.local/state/clusterctl`, is private to its owner. It holds:

| record.sqlite, record.closed   | The record (`record/database.py`); its stamp when a head last closed it           |
| cluster                        | `ClusterConfig`: members, deadlines, keys, and the head's machine                 |
| head.lock, up.lock             | The head's lock, touched every second for disks with no locks; `locked`'s         |
| head.json, watchdog.json       | The processes of the head and its watchdog                                        |
| values/, files/                | Values that were put, fetched or saved; packs, trimmed to 2 GiB beyond jobs' need |
| entry                          | The script that runs the far end (`remote_head.py`)                               |
| landings/                      | A note for each landing under way, and the user's files that jobs have deleted    |
| staged, endings/               | The hidden files that attempts have among the user's; what to run when jobs end   |
| secrets/, variables/           | The secrets of unfinished jobs; the variables that follow them                    |
| head.log, nodes/NAME/node.log  | Logs                                                                              |

All clusters share the rest of `$CLUSTERCTL_HOME`. `environments/` has the shelf, remembered builds, fetched Pythons and
local nodes' packages, and losing it fails only unfinished jobs. Losing `stamps/` (which content each path last had),
`wheels/` or a `record.closed` costs only time. `remotes/` has where each head elsewhere is, this machine's random name,
and its own landings.
"""

import contextlib
import fcntl
import json
import os
import re
import signal
import stat
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.base import processes, system
from clusterctl.base.files import exists, private_folder, remove, replacing, tail, take_lock
from clusterctl.base.processes import Process
from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.launch.project_file import cluster_name
from clusterctl.protocol.codec import PROTOCOL, Malformed, pack, unpack
from clusterctl.protocol.stored import HEAD, NodeSpec, Settings

# A node that is asked to stop first gives its own tasks their grace.
STOP_SECONDS = 6.0
# A head touches its lock every second. Where a shared disk has no locks, only that shows it to other machines.
PRESENT_SECONDS = 30.0
DEFAULT = "default"
JOB_STARTED, JOB_ENDED = "started", "ended"
# A cluster's entry answers as the agent does, but cannot know a login's marker. Every release begins the line so.
ANSWER_MARK = "clusterctl answers "
_NAME = re.compile(r"\w[\w.-]{0,63}")


class KeyPair(NamedTuple):
    """A CURVE key pair."""

    holder: str  # It is a node's name, `head`, or empty for the pair that nodes show to each other.
    public: str
    secret: str


class HeadMachine(NamedTuple):
    """Several machines may share a home folder, and a process id means something only on one of them."""

    id: int
    name: str


class ClusterConfig(NamedTuple):
    """What `up` has asked of a cluster. While there is a head, only that writes it.

    It is a stored format, so a field is only ever added at the end, with a default.
    """

    id: str
    sockets: str = ""  # This private folder has a path that is short enough for them.
    settings: Settings = Settings()
    members: Sequence[NodeSpec] = ()  # There are none while the cluster is down.
    leftovers: Sequence[NodeSpec] = ()  # `down` could not check these, and will try again.
    owner: Process | None = None  # A private cluster ends with it.
    passes: Sequence[KeyPair] = ()
    ports: Sequence[int] = (0, 0)  # The head listens at these on loopback and on every interface, unless 0.
    next_index: int = 0  # No new worker gets a lower one, so a removed node leaves a gap.
    machine: HeadMachine | None = None  # Its last head was started there, and has not been taken down.
    former: Sequence[str] = ()  # These words of `up` name the SSH hosts or Slurm jobs that it had before `down`.
    protocol: int = 2  # Its last head spoke this. The last release that did not say so spoke 2.


class OtherRelease(ClusterUnavailable):
    """A running cluster's daemons are of another release, so only `down` can talk to them."""

    def __init__(self, name: str) -> None:
        option = "" if name == DEFAULT else f" --cluster {name}"
        super().__init__(
            f"cluster {name} was started by another release of clusterctl\n"
            f"Run `clusterctl down{option}`, and then `clusterctl up{option}` with its hosts. "
            "That cancels unfinished jobs. Results and kept values stay."
        )


def home() -> Path:
    if chosen := os.environ.get("CLUSTERCTL_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "clusterctl").absolute()


def chosen_name(name: str | None) -> str:
    return name if name is not None else os.environ.get("CLUSTERCTL_CLUSTER") or cluster_name() or DEFAULT


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidRequest(f"{name!r} cannot name a cluster\nUse up to 64 letters, digits, and any of . _ -")
    return name


def environments_cache() -> Path:
    """Give the folder in which a submitter keeps what it has packed and fetched for hosts."""
    return home() / "environments"


def write_json(path: Path, value: object) -> None:
    with replacing(path, flushed=False) as file:
        file.write(json.dumps(value).encode())


def _running(path: Path) -> Process | None:
    """Give the process that a file names, if that is still alive."""
    try:
        process = Process(*json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return process if process.alive() else None


class ClusterFolder:
    """A cluster's state folder, which only the head and those who start or stop it open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.record = path / "record.sqlite"
        self.head_log = path / "head.log"
        self.head_lock = path / "head.lock"
        self.values = path / "values"
        self.files = path / "files"
        self.landings = path / "landings"
        self.staged = path / "staged"  # This lists the hidden files that attempts have among the user's.
        self.endings = path / "endings"
        self.secrets = path / "secrets"
        self.variables = path / "variables"
        self.entry = path / "entry"  # A client on another machine runs this script.
        self.wheels = path.parent.parent / "wheels"  # All clusters share this and the next two.
        self.stamps = path.parent.parent / "stamps"
        self.environments = path.parent.parent / "environments"

    @classmethod
    def named(cls, name: str | None = None) -> "ClusterFolder":
        return cls(home() / "clusters" / checked_name(chosen_name(name)))

    @classmethod
    def all(cls) -> list["ClusterFolder"]:
        return [cls(path.parent) for path in sorted(home().glob("clusters/*/cluster"))]

    def node(self, name: str) -> Path:
        """Give a local or Slurm node's own folder. For any node, `node.log` in it is its log."""
        return self.path / "nodes" / name.replace("/", "_")

    def log(self, daemon: str) -> Path:
        """Give the log of a node or of the head."""
        return self.head_log if daemon == HEAD else self.node(daemon) / "node.log"

    def exists(self) -> bool:
        return exists(self.path / "cluster")

    def config(self) -> ClusterConfig:
        try:
            return unpack((self.path / "cluster").read_bytes(), ClusterConfig)
        except FileNotFoundError:
            raise ClusterUnavailable(f"there is no cluster named {self.name}\nStart it with `{self.up()}`.") from None
        except OSError as error:
            raise ClusterUnavailable(f"cannot read {error.filename}: {error.strerror}") from None
        except Malformed:
            problem = "is damaged, or from a newer clusterctl\nIt has been left as it is."
            raise ClusterUnavailable(f"{self.path / 'cluster'} {problem}") from None

    def config_or_blank(self) -> ClusterConfig:
        """A cluster that does not exist yet has been asked for nothing."""
        return self.config() if self.exists() else ClusterConfig("")

    def save(self, config: ClusterConfig) -> None:
        with replacing(self.path / "cluster", flushed=not config.owner) as file:
            file.write(pack(config))

    def head(self) -> Process | None:
        return _running(self.path / "head.json")

    def watchdog(self) -> Process | None:
        return _running(self.path / "watchdog.json")

    def is_foreign(self) -> bool:
        """Say whether the head, if there is one, runs on another machine."""
        machine = self.config().machine
        return machine is not None and machine.id != system.machine_id() and not self.head()

    def check_here(self) -> None:
        """Raise if a head on another machine has this folder, whose record only that machine may then open."""
        if self.is_foreign() and (machine := self.config().machine) and self._is_in_use(machine):
            raise ClusterUnavailable(
                f"the head of cluster {self.name} runs on {machine.name}, which shares {self.path}\n"
                "Run the command there, or give this machine a cluster of its own with --cluster NAME."
            )

    def _is_in_use(self, machine: HeadMachine) -> bool:
        is_namesake = machine.name == os.uname().nodename  # It may be this very container, before a restart.
        try:
            with self.head_lock.open("rb") as lock:
                if not is_namesake and time.time() - os.fstat(lock.fileno()).st_mtime < PRESENT_SECONDS:
                    return True
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def is_of_other_release(self) -> bool:
        """Say whether another release has started the cluster, and it has not been taken down since."""
        config = self.config_or_blank()
        return bool(config.members) and config.protocol != PROTOCOL

    def check_release(self) -> None:
        if self.is_of_other_release():
            raise OtherRelease(self.name)

    def note_head(self, watchdog: Process | None) -> None:
        """Say that this process is the head."""
        if watchdog:
            write_json(self.path / "watchdog.json", watchdog)
        write_json(self.path / "head.json", Process.current())

    def absence(self) -> ClusterUnavailable:
        """Make the error for someone who needs the head, when there is none."""
        config = self.config()
        try:
            self.check_here()
            self.check_release()
        except ClusterUnavailable as not_ours:
            return not_ours
        if config.owner:
            return ClusterUnavailable(f"the head of private cluster {self.name} has ended")
        if config.members:
            advice = f"`{self.up()}` resumes it."
            if self.watchdog():
                advice = f"It has crashed, and is about to be restarted. If it is not, {advice}"
            return ClusterUnavailable(f"the head of cluster {self.name} is not running\n{advice}")
        return ClusterUnavailable(f"cluster {self.name} is down\nStart it with `{self.up()}`.")

    def up(self) -> str:
        return "clusterctl up" if self.name == DEFAULT else f"clusterctl up --cluster {self.name}"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep others from starting or stopping the cluster. This makes its folder."""
        try:
            self.path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            (private_folder(self.path.parent) / ".clusterctl-home").touch()  # No project then includes it.
            lock = take_lock(private_folder(self.path) / "up.lock")
        except OSError as error:
            raise self.unwritable(error) from None
        try:
            yield
        finally:
            os.close(lock)

    def unwritable(self, error: OSError) -> ClusterUnavailable:
        advice = "Free some space there, or set CLUSTERCTL_HOME to a folder that you can write."
        return ClusterUnavailable(f"cannot write the state folder {self.path}: {error.strerror or error}\n{advice}")

    def remove(self) -> None:
        remove(self.path)


def head_address(config: ClusterConfig) -> str:
    return f"ipc://{config.sockets}/head"


def owns_sockets(config: ClusterConfig) -> bool:
    """After a reboot, anyone could make a folder of that name."""
    try:
        found = os.lstat(config.sockets)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()


class NodeConfig(NamedTuple):
    """What a node reads when it starts, and whenever it dials the head."""

    cluster: str  # The cluster's random id.
    name: str
    workers: int | None  # With None it has one for each CPU that it may use.
    store_memory: int | None
    orphan_timeout: float
    private: bool  # The cluster ends with its head.
    head_key: str
    public_key: str
    secret_key: str
    peer_public_key: str
    peer_secret_key: str
    head: str = ""  # The head's ZeroMQ address, as seen from this host.
    listen: str = ""  # Peers find this node at an ipc address, or this host's IP address.
    cache: str = ""  # This folder holds project files, and several nodes may share it.
    packages: tuple[str, ...] = ()  # The NumPy that came with the runtime goes on the tasks' PYTHONPATH.
    head_folder: str = ""  # It is set only on the head's own machine.
    has_chosen_python: bool = False  # `--python` has named its interpreter.
    nice: int = 0  # Its runners have this priority, or the node's own if that is lower.


class NodeFolder:
    """A node's folder, through which any process on the host can find, start and stop the node."""

    def __init__(self, path: Path, cluster: str, name: str) -> None:
        self.path = path
        self.mark = f"{cluster}/{name}/"
        self.log = path / "node.log"
        self.config = path / "node.json"
        self.allocation = path / "allocation"  # A Slurm job writes here its id, and whether it has started or ended.
        self.scratch = path / "scratch"  # Its spilled values and workspaces end with the node.
        memory = system.shared_memory_folder()
        self.memory = Path(memory, f"clusterctl-{cluster}-{name.replace('/', '_')}") if memory else None

    def value_folders(self) -> list[Path]:
        """Say where the node keeps large values: in shared memory if there is any, and last on disk."""
        return [*filter(None, [self.memory]), self.scratch / "values"]

    @staticmethod
    def read_config(path: Path) -> NodeConfig:
        config = NodeConfig(**json.loads((path / "node.json").read_bytes()))
        return config._replace(packages=tuple(config.packages))

    def write_config(self, config: NodeConfig) -> None:
        private_folder(self.path)
        write_json(self.config, config._asdict())

    def allocation_news(self, job: str) -> str:
        """Give what a Slurm job has last said of itself, if anything."""
        id, _, news = tail(self.allocation).partition(" ")
        return news if id == job else ""

    def running(self) -> Process | None:
        return _running(self.path / "process.json")

    def ensure(
        self, config: NodeConfig, replace: bool, command: Sequence[str] = (), variables: dict[str, str] | None = None
    ) -> subprocess.Popen[bytes] | None:
        """Point a running node at the head, or else start one, detached. Give the child if it started one.

        By default the command is the node itself, in this Python.
        """
        if replace or not self.running():
            self.stop(patient=False)
        self.write_config(config)
        if node := self.running():
            node.send(signal.SIGWINCH)  # It means "dial again", and is harmless to a node that is starting.
            return None
        with self.log.open("ab") as log:
            child = subprocess.Popen(
                command or processes.command("node", str(self.path), python=sys.executable),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={**(variables or os.environ), processes.MARK: self.mark},
                start_new_session=True,
            )
        write_json(self.path / "process.json", Process.find(child.pid) or Process(child.pid, 0.0))
        return child

    def ending(self, child: subprocess.Popen[bytes] | None, log_start: int) -> str:
        """Say how the node ended, which only its parent can know, and the last that it logged."""
        how = processes.describe_exit(child.wait()) if child else "exited"
        return f"the node {how}\n{tail(self.log, start=log_start)}".strip()

    def stop(self, patient: bool = True) -> list[Process]:
        """End the node and whatever it left, and clear its values and keys. Give what would not end."""
        if not self.config.exists():
            return []
        roots = [node] if (node := self.running()) else []
        if node and patient:
            node.send(signal.SIGTERM)
            node.send(signal.SIGCONT)
            node.wait(STOP_SECONDS)
        survivors = processes.end(lambda: processes.trees(roots, self.mark), grace=0)
        self.clear()
        if not survivors:
            self.config.unlink(missing_ok=True)
        return survivors

    def clear(self) -> None:
        for folder in filter(None, (self.memory, self.scratch)):
            remove(folder)
