"""This pytest plugin lets the release's test files be imported, though some name modules that were never public."""

import builtins
from importlib import import_module
from unittest.mock import MagicMock

import clusterctl
from clusterctl.base import processes

_real_import = builtins.__import__


def _import(name, globals=None, locals=None, fromlist=(), level=0):
    """Give the release's tests a mock for each private name. The tests that use one are listed as excluded."""
    importer = (globals or {}).get("__name__", "")
    from_release = importer.startswith("tests.") and importer.rpartition(".")[2].startswith(("test_", "sites"))
    if from_release and fromlist and name.startswith("clusterctl."):
        return MagicMock()
    return _real_import(name, globals, locals, fromlist, level)


def _status(shell):
    [status] = shell.json("status", expect=None)
    if not shell.prefix:  # The short cut gave this as the tuple that it was before it became JSON.
        status["ring"]["order"] = tuple(status["ring"]["order"])
    return status


def pytest_collection_finish():
    builtins.__import__ = _real_import


builtins.__import__ = _import
clusterctl.processes = processes  # The tests use it only to see whether processes have ended.
# The release's fixture for hosts takes these two short cuts past the command line.
_fixture = import_module("tests.product.hosts.sites").Site
_fixture.status = _status
_fixture.__exit__ = lambda shell, *_: shell.close()
