"""Each scenario leaves the same tree and prints the same through clusterctl, wherever it runs, as with plain bash."""

import subprocess
from typing import NamedTuple

import pytest

from tests import warm
from tests.folders import picture
from tests.servers import required

# `job OPTIONS -- SCRIPT ITEM...` runs the script for each item, which is its $1. `stage` does the same, detached.
WITH_BASH = """
job() { while [ "$1" != -- ]; do shift; done; local script=$2 item; shift 2
        for item in "${@:-}"; do bash -c "$script" _ "$item"; done; }
stage() { job "$@" > /dev/null; }
behind() { job "$@"; }; export GATE=/
"""
WITH_CLUSTERCTL = """
job() { local options=(); while [ "$1" != -- ]; do options+=("$1"); shift; done; local script=$2; shift 2
         clusterctl submit "${options[@]}" -- bash -c "$script" _ ${1+:::} "$@"; }
stage() { job --detach "$@" > /dev/null; }
behind() { local id=$(job --detach "$@"); touch "$GATE"; clusterctl wait $id; }
"""


class Scenario(NamedTuple):
    setup: str
    script: str
    needs: str = "bash"


SCENARIOS = {
    "make rebuilds just what is stale": Scenario(
        r"""
        printf 'all: a.o b.o\n%%.o: %%.c\n\tcp $< $@\n' > Makefile
        echo old > a.o; echo new > a.c; echo source > b.c; echo kept > b.o
        touch -d '-3 hours' a.o b.c; touch -d '-2 hours' a.c b.o
        """,
        "job --out '*.o' -- make; make -q; job -- make",
        "make",
    ),
    "a merge has every ignored piece": Scenario(
        "echo out/ > .gitignore",
        """
        stage --name pieces --out 'out/{}.txt' -- 'mkdir -p out; sleep 0.1; echo $1 > out/$1.txt' 1 2 3 4 5 6
        stage --name count --after pieces --out out/count -- 'ls out/*.txt | wc -l > out/count'
        job --after count --out all.txt -- 'cat out/* | tee all.txt'
        """,
    ),
    "folders keep their modes and other files": Scenario(
        "mkdir -p results empty ../beside; echo precious | tee results/old ../beside/old > /dev/null; chmod 750 empty",
        """
        umask 027
        job --out results --out ../beside -- 'stat -c %a empty; mkdir -p results/deep/empty ../beside
            echo new | tee results/deep/new ../beside/new > results/tool; chmod 755 results/tool
            : > results/secret; chmod 600 results/secret'
        tail ../beside/*
        """,
    ),
    "links go and come back": Scenario(
        """
        mkdir -p ../library runs/1; echo far > ../library/far; echo near > runs/1/near; echo before > real
        ln -s ../library lib; ln -s runs/1 latest; ln -s nowhere dangling; ln -s "$PWD/runs" absolute
        ln -s real through; ln -s /dev/null void
        """,
        """
        job --out made --out through -- 'cat lib/far latest/near absolute/1/near void; readlink lib latest dangling void
            mkdir made; echo 1 > made/file; ln -s file made/link; ln -s ../runs made/up; ln -s gone made/broken
            cp -P absolute made/; echo after > through'
        """,
    ),
    "globs bring back only what is new": Scenario(
        "mkdir plots; echo old > plots/old.png; echo 'old' > 'plots/[a] 1.png'",
        """
        job --out 'plots/*.png' -- 'echo "$1" > "plots/$1 1.png"; sleep 0.1; echo 2 >> "plots/$1 1.png"' '[a]' b c d e
        job --out 'deep/**/*.txt' -- 'mkdir -p deep/x/y; echo 1 > deep/x/y/z.txt'
        """,
    ),
    "two jobs at once leave each other alone": Scenario(
        "echo yesterday | tee one > two",
        """
        stage --name slow --on $NODE --out one -- 'echo today > one; sleep 1; echo still >> one'
        job --on $NODE --out two -- 'echo now >> two'
        job --after slow -- 'cat one two'
        """,
    ),
    "a stream sees its earlier outputs": Scenario(
        "echo old > a; echo b > .gitignore",
        """
        stage --stream $STREAM --env GATE --out a --out b -- \\
            'until [ -e $GATE ]; do sleep .1; done; echo new | tee a > b'
        behind --stream $STREAM -- 'cat [ab]'
        """,
    ),
    "a background writer is waited for": Scenario(
        "",
        # Plain bash needs the pipe to wait for the writer, which holds it as its stderr.
        "job --out log -- '{ echo first; sleep 1.3; echo last; } > log & echo left' 2>&1 | cat; cat log",
    ),
    "an ignored output is added to, and a later stage has all of it": Scenario(
        "printf '*.log\\nruns\\n' > .gitignore; mkdir runs; echo precious | tee history.log runs/a.log > plot.log",
        """
        job --out history.log --out runs --artifact 'plot*' -- 'mkdir runs/.cache
            echo new | tee -a history.log runs/a.log runs/.cache/b >> plot.log'
        job --after last -- 'cat runs/.cache/b'
        """,
    ),
    "a checkpoint and an input lie behind links": Scenario(
        """
        printf 'ckpt\\ninputs\\n' > .gitignore; mkdir ../disk store; echo 500 | tee ../disk/1 ../disk/2 > store/1
        ln -s "$PWD/../disk" ckpt; ln -s "$PWD/../disk" inputs; ln -s store kept; ln -s store/1 latest
        """,
        """
        job --checkpoint 'ckpt/{}' -- 'mkdir -p ckpt; echo 1 >> ckpt/$1' 1 2 3
        job --checkpoint kept/1 -- 'echo 2 >> kept/1'; job --checkpoint latest -- 'echo 3 >> latest'
        job -- 'cat $1' inputs/1; tail ../disk/*
        """,
    ),
    "git says what goes": Scenario(
        r"""
        git init -q; mkdir -p pkg node_modules; touch pkg/m.py node_modules/vendored.js forced.log
        printf '*\n!*/\n!*.py\n' > .gitignore; git add -f forced.log node_modules; echo named > in.txt
        """,
        "job -- 'ls pkg node_modules *.log; cat $1' in.txt",
        "git",
    ),
}


def run(folder, environment, *parts):
    clusterctl, server = warm.for_scripts()
    command = ["bash", "-euo", "pipefail", "-c", "\n".join([f'clusterctl() {{ {clusterctl} "$@"; }}', *parts])]
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        pass_fds=[server],
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, picture(folder)


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    outcomes = {}

    def outcome(scenario, environment):
        if scenario not in outcomes:
            (folder := tmp_path_factory.mktemp("bash") / "project").mkdir()
            outcomes[scenario] = run(folder, environment, WITH_BASH, *scenario[:2])
        return outcomes[scenario]

    return outcome


@pytest.mark.parametrize("place", ["local", "shared", "bare"])
@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
def test_clusterctl_does_what_bash_does(project_on, oracle, scenario, place):
    required(scenario.needs)
    site = project_on(place)
    environment = site.environment | {"NODE": site.names[0], "STREAM": place, "GATE": str(site.gate)}
    assert run(site.folder, environment, WITH_CLUSTERCTL, *scenario[:2]) == oracle(scenario, environment)
