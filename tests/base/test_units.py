import pytest

from clusterctl.base.units import format_duration, format_size, parse_duration, parse_size
from clusterctl.client.options import merged
from clusterctl.errors import InvalidRequest
from clusterctl.protocol.stored import Options


def test_durations_and_sizes_are_read():
    durations = {"90": 90, "1.5s": 1.5, "500ms": 0.5, "20m": 1200, "1h30m": 5400, "1h 30min": 5400, "2d": 172800}
    assert {text: parse_duration(text, "--timeout") for text in durations} == durations
    sizes = {"2000000": 2_000_000, "4k": 4096, "512M": 512 << 20, "2GiB": 2 << 30, "1.5 GB": 3 << 29}
    assert {text: parse_size(text, "--memory") for text in sizes} == sizes


@pytest.mark.parametrize("text", ["", "0", "-1", "nan", "inf", "1e999", "soon", "1h30", "1m1h", "1,5s", "2iB"])
@pytest.mark.parametrize("parse", [parse_duration, parse_size])
def test_anything_else_is_refused(parse, text):
    with pytest.raises(InvalidRequest, match=r"^--option: .*\nWrite it like"):
        parse(text, "--option")


def test_rounding_carries_into_the_next_unit():
    durations = {0: "0s", 0.25: "250ms", 0.9999: "1s", 1.54: "1.5s", 59.7: "1m", 185: "3m05s", 3599.9: "1h"}
    durations |= {5400: "1h30m", 187200: "2d04h"}
    assert {seconds: format_duration(seconds) for seconds in durations} == durations
    sizes = {0: "0 B", 1023: "1023 B", 1536: "1.5 KiB", (1 << 20) - 1: "1 MiB", 120 << 30: "120 GiB"}
    assert {size: format_size(size) for size in sizes} == sizes


@pytest.mark.parametrize("name", ["memory", "gpu_memory"])
@pytest.mark.parametrize("value", [4000, "4000", 0.5, 4000.0, "4k"])
def test_memory_that_lacks_its_unit_is_refused(name, value):
    with pytest.raises(InvalidRequest, match="bytes\nGive it a unit"):
        merged(Options(), {name: value})
