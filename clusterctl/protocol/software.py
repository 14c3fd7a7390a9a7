"""Messages about a job's interpreter and packages: what a node has, and what it is sent."""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.stored import Package, Recipe, Survey

# A recipe of this mode is for the requirements that a node adds to its own Python, for all jobs.
FOR_NODE = "node"
# In a task, this variable has what goes before the project's paths. The hooks of editable installs read it.
ROOT_VARIABLE = "CLUSTERCTL_ROOT"


class SurveyNodes(NamedTuple):
    """A client asks what the healthy nodes have, or only one. The answer is `Surveys`."""

    recipe: Recipe
    folder: str  # The job's, or empty if the head is on another machine.
    locales: Sequence[str] = ()  # These variables name the job's locale and time zone, as NAME=VALUE.
    node: str = ""


class TakeSurvey(NamedTuple):
    """The head asks that of a node, which answers `Surveyed`."""

    recipe: Recipe
    is_away: bool
    sees_folder: bool
    locales: Sequence[str]


class Surveyed(NamedTuple):
    """One node's survey."""

    node: str
    survey: Survey
    lacking: Sequence[str] = ()  # It does not have these of the locales and time zones.


class Surveys(NamedTuple):
    """The survey of each node that answered."""

    nodes: Sequence[Surveyed]


class FindBuild(NamedTuple):
    """A node for which a job has no build asks the head to make one. The answer is that `Build`."""

    software: str
    survey: Survey


class FindTrees(NamedTuple):
    """A node asks the head to read packages from the shelf. The answer is `FoundTrees`."""

    software: str
    shelved: Sequence[str]
    is_outline: bool  # Only their metadata need be read, and the other files are listed unread.


class FoundTrees(NamedTuple):
    """The packages in order, of which only the trees count. The head serves their blocks for a while."""

    packages: Sequence[Package]


class FindRequirements(NamedTuple):
    """A node asks for what `up -r` gives it. The answer is that `Build`, or `Ok` if it is to stay as it is."""

    survey: Survey
    is_first: bool  # It has not been answered since it started.
    is_trial: bool  # It asks for the trial call of an `up`, which may have named another file.


class GetInstalling(NamedTuple):
    """A client asks how far a job's packages have come. The answer is `Ok`, with the progress in words."""

    software: str
