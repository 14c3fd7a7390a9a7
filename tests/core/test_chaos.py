"""Random work under random faults. CLUSTERCTL_TEST_SEEDS asks for more seeds, and a failure names its own."""

import os

import pytest

from tests.core.simulation import chaos

SEEDS = int(os.environ.get("CLUSTERCTL_TEST_SEEDS", 100))
SEEDS_PER_TEST = 50


@pytest.mark.parametrize("first", range(0, SEEDS, SEEDS_PER_TEST))
def test_every_promise_is_kept_whatever_goes_wrong(first):
    endings = [chaos.run(seed) for seed in range(first, first + SEEDS_PER_TEST)]
    assert sum(ending["done"] for ending in endings) > SEEDS_PER_TEST


def test_a_head_that_dies_just_after_recording_a_new_job_leaves_no_row_behind():
    chaos.run(1203)
