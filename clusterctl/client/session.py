"""Handles in users' own pickle files, from release 0.2.0, name these two by this module."""

from clusterctl.executor.session import Reference, rejoin

__all__ = ["Reference", "rejoin"]
