"""Where clusters keep their state on the head's machine, and what `up` has asked of each."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clusterctl.errors import ClusterUnavailable, InvalidRequest
from clusterctl.processes import Process
from clusterctl.protocol.codec import Malformed, pack, unpack
from clusterctl.protocol.disk import exists, private_folder, replacing
from clusterctl.protocol.members import Member, Settings

DEFAULT = "default"
_NAME = re.compile(r"\w[\w.-]{0,63}")


class Pass(NamedTuple):
    """A CURVE key pair."""

    holder: str  # A node's name, `head`, or empty for the pair that nodes show to each other.
    public: str
    secret: str


class ClusterConfig(NamedTuple):
    """A stored format: add fields only at the end, with defaults. While there is a head, only it writes this."""

    id: str
    sockets: str = ""  # A private folder with a path that is short enough for them.
    settings: Settings = Settings()
    members: Sequence[Member] = ()  # None while the cluster is down.
    leftovers: Sequence[Member] = ()  # Those that `down` could not check, and will try again.
    owner: Process | None = None  # A private cluster ends with it.
    passes: Sequence[Pass] = ()
    ports: Sequence[int] = (0, 0)  # On loopback, and on every interface. 0: not listening there.
    next_index: int = 0  # No new worker gets a lower one, so a removed node leaves a gap.


def home() -> Path:
    if chosen := os.environ.get("CLUSTERCTL_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "clusterctl").absolute()


class ClusterFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.name
        self.record = path / "record.sqlite"
        self.head_log = path / "head.log"
        self.values = path / "values"
        self.files = path / "files"
        self.spool = path / "spool"
        self.wheels = path.parent.parent / "wheels"  # Shared by all clusters.

    @classmethod
    def named(cls, name: str | None = None) -> "ClusterFolder":
        name = name if name is not None else os.environ.get("CLUSTERCTL_CLUSTER") or DEFAULT
        if not _NAME.fullmatch(name):
            raise InvalidRequest(f"{name!r} cannot name a cluster\nUse up to 64 letters, digits, and any of . _ -")
        return cls(home() / "clusters" / name)

    @classmethod
    def all(cls) -> list["ClusterFolder"]:
        return [cls(path.parent) for path in sorted(home().glob("clusters/*/cluster"))]

    def node(self, name: str) -> Path:
        """A local or Slurm node's own folder. For any node, `node.log` in it is its log."""
        return self.path / "nodes" / name.replace("/", "_")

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

    def save(self, config: ClusterConfig) -> None:
        with replacing(self.path / "cluster") as file:
            file.write(pack(config))
            if not config.owner:
                file.flush()
                os.fsync(file.fileno())

    def head(self) -> Process | None:
        try:
            head = Process(*json.loads((self.path / "head.json").read_bytes()))
        except (OSError, ValueError, TypeError):
            return None
        return head if head.alive() else None

    def note_head(self) -> None:
        with replacing(self.path / "head.json") as file:
            file.write(json.dumps(Process.current()).encode())

    def absence(self) -> ClusterUnavailable:
        """What to tell someone who needs the head, when there is none."""
        config = self.config()
        if config.owner:
            return ClusterUnavailable(f"the head of private cluster {self.name} has ended")
        if config.members:
            return ClusterUnavailable(f"the head of cluster {self.name} is not running\n`{self.up()}` resumes it.")
        return ClusterUnavailable(f"cluster {self.name} is down\nStart it with `{self.up()}`.")

    def up(self) -> str:
        return "clusterctl up" if self.name == DEFAULT else f"clusterctl up --cluster {self.name}"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep others from starting or stopping the cluster. Makes its folder."""
        try:
            self.path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            (private_folder(self.path.parent) / ".clusterctl-home").touch()  # Keeps it out of any project round it.
            lock = os.open(private_folder(self.path) / "up.lock", os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise self.unwritable(error) from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
        finally:
            os.close(lock)

    def outdated(self) -> ClusterUnavailable:
        """Make the error for work that daemons of an earlier release would get wrong."""
        return ClusterUnavailable(
            f"cluster {self.name} is still running an earlier release of clusterctl, which cannot run this\n"
            f"Once its jobs have finished, take it down, and run `{self.up()}` again."
        )

    def unwritable(self, error: OSError) -> ClusterUnavailable:
        advice = "Free some space there, or set CLUSTERCTL_HOME to a folder that you can write."
        return ClusterUnavailable(f"cannot write the state folder {self.path}: {error.strerror or error}\n{advice}")

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def head_address(config: ClusterConfig) -> str:
    return f"ipc://{config.sockets}/head"


def owns_sockets(config: ClusterConfig) -> bool:
    """After a reboot, anyone could make a folder of that name."""
    try:
        found = os.lstat(config.sockets)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid()
