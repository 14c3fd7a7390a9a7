import pytest

from clusterctl.errors import InvalidRequest
from clusterctl.launch.hosts import parse_hosts, read_hostfile, ssh_config_hosts
from clusterctl.protocol.stored import NodeSpec

DEFAULTS = NodeSpec("", "", workers=2, python="python3.12")
HOSTFILE = "lab1\nlab2 slots=8 max_slots=16\n4/ada@lab3:2222 setup='module load x # y'\n"


def read(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_hostfile(tmp_path / "hosts", DEFAULTS)


@pytest.mark.parametrize(
    ("word", "name", "host", "port"),
    [
        ("lab1.example.org", "lab1.example.org", "lab1.example.org", None),
        ("ada@lab1", "lab1", "ada@lab1", None),
        ("ada@example.org@lab1:2222", "lab1:2222", "ada@example.org@lab1", 2222),
        ("ssh://ada@lab1:2222/", "lab1:2222", "ada@lab1", 2222),
        ("192.0.2.7", "192.0.2.7", "192.0.2.7", None),
        ("2001:db8::7", "2001:db8::7", "2001:db8::7", None),
        ("ada@[::1]:22", "[::1]:22", "ada@::1", 22),
        ("head", "head:ssh", "head", None),
        ("local1", "local1:ssh", "local1", None),
    ],
)
def test_a_node_is_named_after_its_host(word, name, host, port):
    assert parse_hosts([word], DEFAULTS) == [DEFAULTS._replace(name=name, kind="ssh", host=host, port=port)]


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["lab[08-10]"], ["lab08", "lab09", "lab10"]),
        (["r[1-2]n[1,9-10],local"], ["r1n1", "r1n9", "r1n10", "r2n1", "r2n9", "r2n10", "local1"]),
        (["lab2", "lab[1-2]", "ssh://lab1"], ["lab2", "lab1"]),
        (["ada@lab1", "bo@lab1", "lab1", "ada@lab1:23"], ["ada@lab1", "bo@lab1", "lab1", "lab1:23"]),
    ],
)
def test_ranges_expand_repeats_collapse_and_names_differ(words, names):
    assert [spec.name for spec in parse_hosts(words, DEFAULTS)] == names


@pytest.mark.parametrize(
    "word",
    [
        "",
        "-v",
        "-l@lab1",
        "ada@-v",
        "ssh://-v",
        "..",
        "a/b",
        "a b",
        "a;b",
        "4",
        "lab1:0",
        "lab1:x",
        "a[3-1]",
        "a[1-9999]",
    ],
)
def test_what_is_not_a_host_is_refused(word):
    with pytest.raises(InvalidRequest):
        parse_hosts([word], DEFAULTS)


def test_a_hostfile_line_overrides_the_command_line(tmp_path):
    assert read(tmp_path, HOSTFILE + "3/: python=~/bin/python") == [
        NodeSpec("lab1", "ssh", "lab1", workers=2, python="python3.12"),
        NodeSpec("lab2", "ssh", "lab2", workers=8, python="python3.12"),
        NodeSpec("lab3:2222", "ssh", "ada@lab3", 2222, workers=4, python="python3.12", setup="module load x # y"),
        NodeSpec("local1", "local", workers=3, python="~/bin/python"),
    ]


@pytest.mark.parametrize(
    "content",
    [
        HOSTFILE.replace("\n", "\r\n").encode("utf-8-sig"),
        HOSTFILE.replace("\n", "\r").encode("utf-16"),
        HOSTFILE.replace("\n", "\t# Zoë's\n\n  ").encode("latin-1"),
        HOSTFILE.replace(" slots", "\xa0slots") + HOSTFILE,
    ],
)
def test_an_untidy_hostfile_reads_like_a_clean_one(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, HOSTFILE)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("lab2 workers=0", "whole number"),
        ("lab2 wrokers=2", "not an option"),
        ("lab2 lab3", "one host a line"),
        ("2/lab2 slots=3", "twice"),
        ("lab2 setup='a", "quotation"),
        ("lab1 workers=7", "also on line 1"),
    ],
)
def test_a_bad_line_is_named_by_number(tmp_path, line, complaint):
    with pytest.raises(InvalidRequest, match=f"(?s)line 3: .*{complaint}"):
        read(tmp_path, f"lab1\n\n{line}\n")


def test_a_hostfile_without_hosts_is_refused(tmp_path):
    with pytest.raises(InvalidRequest, match="names no hosts"):
        read(tmp_path, "# lab1\n")


def test_aliases_come_from_the_ssh_configuration_and_its_includes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert ssh_config_hosts() == []
    (tmp_path / ".ssh/more").mkdir(parents=True)
    (tmp_path / ".ssh/config").write_text("Include more/*\nHost lab1 lab* !lab9  # Ours\n  HostName elsewhere\n")
    (tmp_path / ".ssh/more/gpu").write_text('host="gpu1" lab1\nInclude ~/.ssh/config\n')
    assert ssh_config_hosts() == ["gpu1", "lab1"]


@pytest.mark.parametrize("line", ["lab1:4", "lab1:4 binding=rr", "lab0,lab1:4", "lab1:4:ifhn=eth0"])
def test_a_count_of_slots_is_not_dialled_as_a_port(tmp_path, line):
    with pytest.raises(InvalidRequest, match=r"line 1: lab1:4 could be a count .*\nWrite `lab1 workers=4`"):
        read(tmp_path, line)
    assert [node.port for node in read(tmp_path, "ssh://lab1:4\nlab2:22\nlab3:2222")] == [4, 22, 2222]
