"""An option is declared for the command line, for Python and for the record. The three must agree."""

import datetime

import pytest

from clusterctl.cli.control_flags import ControlFlags
from clusterctl.client.options import Choices, merged
from clusterctl.protocol.stored import Options


def test_every_flag_sets_the_option_of_its_name_unless_it_is_the_jobs_own():
    jobs_own = {"after", "cache", "clean_env", "env", "fail_fast", "name", "on_done", "port", "secret", "sync"}
    assert set(ControlFlags._fields) - set(Options._fields) == jobs_own


def test_python_has_every_option_that_does_not_need_a_whole_job():
    derived, for_jobs = {"fresh", "most_memory", "round"}, {"delay", "max_parallel", "ok_statuses", "torchrun"}
    assert set(Options._fields) - set(Choices.__annotations__) == derived | for_jobs


@pytest.mark.parametrize("name", ["checkpoint_every", "cpus", "gpus", "memory", "on", "retries", "stream", "timeout"])
def test_a_value_of_the_wrong_kind_is_refused_by_name(name):
    with pytest.raises(TypeError, match=name):
        merged(Options(), {name: datetime.timedelta(seconds=1)})
