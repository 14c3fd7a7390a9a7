import pytest

from clusterctl.errors import InvalidRequest
from clusterctl.integrations import dask


def test_a_dask_that_is_too_old_is_named_with_the_version_that_would_do(monkeypatch):
    monkeypatch.delattr("dask.local.convert_legacy_graph")
    monkeypatch.setattr("dask.__version__", "2024.10.0")
    with pytest.raises(InvalidRequest, match=r"Dask 2024\.10\.0 is too old: clusterctl needs 2024\.11\.2 or newer"):
        dask.compute({"a": 1}, "a", submit=None, cancel=None)
