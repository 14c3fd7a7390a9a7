"""These describe a job's interpreter and packages: what it needs, what a node has, and what that node is sent.

`Software` and `RanWith` are stored formats, so a field is only ever added at the end, with a default.
"""

from collections.abc import Sequence
from typing import NamedTuple

# A job sends a node what that lacks, or all of the submitter's environment, or only its requirements.
AS_NEEDED, SYNC, NO_SYNC = "", "sync", "no-sync"
# This variable gives a runner the folder with its environment's programs, which leads any PATH that the job sets.
PROGRAMS = "CLUSTERCTL_PROGRAMS"


class Platform(NamedTuple):
    """A platform is all that decides which binaries a Python can load."""

    implementation: str
    minor: int
    abi_flags: str
    machine: str
    libc: str  # This is glibc, musl or macos.
    release: str  # This is the version of the libc, or of macOS.

    def __str__(self) -> str:
        return f"Python 3.{self.minor}{self.abi_flags} on {self.machine} with {self.libc} {self.release}"


class Interpreter(NamedTuple):
    """This is what a Python says of itself."""

    executable: str
    version: str
    platform: Platform
    prefix: str
    base_prefix: str
    base_executable: str
    stdlib: str
    path: Sequence[str]  # This is its import path, without the standard library.


class Pin(NamedTuple):
    """This is an installed distribution, by its normalised name."""

    name: str
    version: str


class Need(NamedTuple):
    """A job's code imports this top-level module, or runs this program, or else just uses this distribution."""

    distribution: str  # It is empty for a module that belongs to none.
    module: str = ""
    program: str = ""
    required: bool = False  # No task could run without it.


class Recipe(NamedTuple):
    """This is a job's environment as its submitter has it. It holds no index and no credentials."""

    interpreter: Interpreter
    installed: Sequence[Pin]
    modules: Sequence[str]  # The submitter can import all of these.
    needs: Sequence[Need]
    mode: str = AS_NEEDED
    requirements: str = ""  # This is the path of a file...
    requirements_digest: str = ""  # ...and this sums up its content.
    pickles: bool = False  # The job's calls need the submitter's minor version.
    program: str = ""  # A command starts Python by this name.


class Survey(NamedTuple):
    """This is what a node has, as far as one recipe cares. Nodes with equal surveys get the same build."""

    platform: Platform
    version: str
    lacking: Sequence[Need]
    installed: Sequence[Pin]
    libraries: Sequence[str]  # It has these of the shared libraries that a Python needs.
    is_submitters: bool = False  # It runs from the submitter's own environment.
    foreign: bool = False  # The recipe's program is a Python of another version than the node's.


class Package(NamedTuple):
    """A package is an archive of files, which is named by its content: a distribution, or a part of a Python."""

    name: str
    version: str
    key: str
    size: int


class Build(NamedTuple):
    """A build is what the nodes of one survey are sent."""

    survey: Survey
    packages: Sequence[Package]
    python: str = ""  # The packages include a Python of this version.
    isolated: bool = False  # The node's own packages are hidden.
    notices: Sequence[str] = ()


class Software(NamedTuple):
    """A spec's environment names a blob with this: a recipe, and its builds for the nodes that were there."""

    recipe: Recipe
    builds: Sequence[Build] = ()


class RanWith(NamedTuple):
    """A node has this recorded for each job."""

    node: str
    python: str
    executable: str  # It is empty for a Python that was sent.
    sent: Sequence[Pin]
    own: Sequence[Pin]  # The job imports these from the node's own installation.


class SurveyNodes(NamedTuple):
    """A client asks what the healthy nodes have, or only one. The answer is `Surveys`."""

    recipe: Recipe
    node: str = ""


class TakeSurvey(NamedTuple):
    """The head asks that of a node, which replies with `Surveyed`."""

    serial: int
    recipe: Recipe


class Surveyed(NamedTuple):
    """This is one node's survey."""

    serial: int
    node: str
    survey: Survey
    held: Sequence[str]  # It has the packages with these keys.


class Surveys(NamedTuple):
    """This has the survey of each node that answered."""

    nodes: Sequence[Surveyed]


class FindBuild(NamedTuple):
    """A node for which a job has no build asks the head to make one. The answer is that `Build`."""

    software: str
    survey: Survey


class Installing(NamedTuple):
    """A node says again and again how many bytes of a job's packages it has. At the end, they are the total."""

    software: str
    done: int
    total: int


class GetInstalling(NamedTuple):
    """A client asks how far that has come. The answer is `Ok`, with the progress in words."""

    software: str
