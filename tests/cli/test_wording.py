"""When a job's summary suggests a --memory."""

from types import SimpleNamespace

import pytest

from clusterctl.base.limits import MIB
from clusterctl.cli.views.wording import usage_text


@pytest.mark.parametrize(
    ("state", "peak", "reserved", "advice"),
    [
        ("done", 15, 0, ""),
        ("done", 15, 500, ""),
        ("done", 3000, 0, "3.75G to keep a node from running more than fit"),
        ("done", 3000, 4096, ""),
        ("done", 500, 8192, "640M to let a node run more at once"),
        ("failed", 3000, 0, ""),
    ],
)
def test_memory_is_suggested_only_where_it_would_change_what_runs_at_once(state, peak, reserved, advice):
    text = usage_text(SimpleNamespace(state=state, cpu_seconds=1.0, peak_bytes=peak * MIB), reserved * MIB)
    assert text.startswith("CPU time") and text.partition("try --memory ")[2] == advice
