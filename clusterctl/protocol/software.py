"""Messages about a job's interpreter and packages: what a node has, and what it is sent."""

from collections.abc import Sequence
from typing import NamedTuple

from clusterctl.protocol.stored import Recipe, Survey

# This variable gives a runner the folder with its environment's programs, which leads any PATH that the job sets.
PROGRAMS = "CLUSTERCTL_PROGRAMS"
# A recipe of this mode is for the requirements that a node adds to its own Python, for all jobs.
FOR_NODE = "node"


class SurveyNodes(NamedTuple):
    """A client asks what the healthy nodes have, or only one. The answer is `Surveys`."""

    recipe: Recipe
    node: str = ""


class TakeSurvey(NamedTuple):
    """The head asks that of a node, which answers `Surveyed`."""

    recipe: Recipe


class Surveyed(NamedTuple):
    """This is one node's survey."""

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
    is_lost: bool = False  # It has a build, and the head has turned out to lack some of that.


class FindRequirements(NamedTuple):
    """A node asks for what `up -r` gives it. The answer is that `Build`, or `Ok` if it is to stay as it is."""

    survey: Survey
    held: Sequence[str]
    is_first: bool  # It has not been answered since it started.
    is_trial: bool  # It asks for the trial call of an `up`, which may have named another file.


class GetInstalling(NamedTuple):
    """A client asks how far a job's packages have come. The answer is `Ok`, with the progress in words."""

    software: str
