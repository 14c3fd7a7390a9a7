import runpy
import shlex
from pathlib import Path

import pytest

from clusterctl.cli.app import COMMANDS, load
from clusterctl.cli.parsing import describe


def test_the_reference_and_the_completions_are_current():
    generated = runpy.run_path(str(Path(__file__).parents[2] / "docs/generate.py"))["generated"]()
    stale = [path.name for path, text in generated.items() if path.read_text() != text]
    assert not stale, "run `python docs/generate.py`"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_a_purpose_explains_every_term_and_shows_real_options(name):
    command = load(name)
    _, paragraphs, terms, examples = describe(command)
    assert len(paragraphs[0]) <= 80
    assert all(meaning for rows in terms.values() for _, meaning in rows)
    assert "--cluster NAME" in dict(terms["Options"])
    own = [example.partition(f"clusterctl {name}")[2] for example in examples if f"clusterctl {name}" in example]
    assert own
    for example in own:
        words = shlex.split(example.partition(" | ")[0].removesuffix(")"), comments=True)
        command.make_parser(command.make_context(name, [], resilient_parsing=True)).parse_args(
            command.sort(words).options
        )
