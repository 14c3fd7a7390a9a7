"""A script's calls on bare hosts give what the same calls give in the script itself."""

import subprocess
import sys
import textwrap

import pytest

START = """
import argparse, dataclasses, enum, functools, os, sys
from pathlib import Path
import clusterctl

DATA = Path(__file__).resolve().parent / "sub"

@dataclasses.dataclass
class Config:
    data: Path = DATA

class Places(enum.Enum):
    DATA = str(DATA)

class Reader:
    ROOT = str(DATA)

    def __init__(self):
        self.own = DATA

    def count(self):
        return count(self.own) + count(self.ROOT)

def count(folder):
    return len(list(Path(folder).glob("*.txt")))

def closure(folder):
    return lambda: count(folder)

def same(function, *args):
    here, there = function(*args), cluster.submit(function, *args).result()
    assert here and here == there, (here, there)

cluster = clusterctl.connect()
"""


def run(site, text, *words):
    site.write("v.txt", "top")
    site.write("sub/v.txt", "below")
    command = [sys.executable, site.write("script.py", START + textwrap.dedent(text)), *words]
    return subprocess.run(command, cwd=site.folder, env=site.environment, capture_output=True, text=True)


def test_an_absolute_path_leads_into_the_copy_from_wherever_it_is_held(project_on):
    script = """
        same(lambda: count(DATA))
        same(lambda: count(Path(__file__).parent))
        same(lambda folder=DATA: count(folder))
        same(lambda config: count(config.data), Config())
        same(lambda: count(Config().data))
        same(lambda args: count(args.data), argparse.Namespace(data=str(DATA)))
        same(closure(DATA))
        same(functools.partial(count, DATA))
        same(Reader().count)
        same(lambda: [Config(DATA / "v.txt"), argparse.Namespace(at=os.getcwd())])
        same(lambda path: count(Places(path).value), str(DATA))
        same(lambda many: count(many[-1].data), [Config() for _ in range(20_000)])
        assert cluster.submit(closure, DATA).result()() == 1
        assert cluster.submit(lambda each: count(each.data), cluster.submit(Config)).result() == 1
        assert set(cluster.gather(cluster.per_worker(functools.partial(count, DATA)))) == {1}
        assert list(cluster.iterate(lambda: iter([Config()]))) == [Config()]
        assert list(cluster.map(lambda each: Config(each.data / "a"), [Config()] * 500)) == [Config(DATA / "a")] * 500
        same(lambda: [clusterctl.connect().options(on=n).submit(lambda: count(DATA)).result() for n in range(4)])
        assert list(cluster.map(lambda n: n * count(DATA), range(3000))) == list(range(3000))
        """
    assert (done := run(project_on("bare"), script)).returncode == 0, done.stderr


@pytest.mark.parametrize("place", ["local", "bare"])
def test_a_call_has_the_scripts_arguments_and_working_folder(project_on, place):
    script = """
        same(lambda: sys.argv[1:])
        actor = cluster.actor(lambda: Path("v.txt"))
        for folder in ".", "sub", "..":
            os.chdir(folder)
            assert actor.read_text().result() == Path("v.txt").read_text()
            same(lambda: Path("v.txt").read_text())
        os.mkdir("new")
        os.chdir("new")
        cluster.submit(lambda: Path("made").write_text("here")).result()
        assert Path("made").read_text() == "here"
        """
    assert (done := run(project_on(place), script, "--lr", "5")).returncode == 0, done.stderr


def test_a_working_folder_that_hosts_lack_is_refused(project_on):
    assert "outside its project" in run(project_on("bare"), "os.chdir('..'); same(os.getcwd)").stderr
