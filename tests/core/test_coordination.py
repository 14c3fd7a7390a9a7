"""Gangs, streams, resident values and per-worker values."""

from clusterctl.base.limits import MIB
from tests.core.simulation import Script, Simulation

ALL = [0, 1, 2, 3]


def worker_of(sim, task):
    sim.outcome(task)
    return sim.starts(task)[-1].worker


def endings(sim, tasks):
    errors = [sim.outcome(task).error for task in tasks]
    return [(error.type, error.derived) if error else "done" for error in errors]


def test_a_gang_starts_together_once_every_worker_is_free(sim):
    busy, gang = sim.submit(seconds=3), sim.client.gang(ALL)
    assert sim.why(gang[2]) == "its gang starts when all 4 of its workers are free"
    assert [worker_of(sim, rank) for rank in gang] == ALL
    assert all(0 < sim.starts(rank)[0].at - sim.outcome(busy).at < 0.01 for rank in gang)


def test_a_gang_of_nodes_takes_one_worker_of_each(sim):
    sim.submit(seconds=60, on=0)
    assert [sim.node_of(rank) for rank in sim.client.gang(["n1", "n2"])] == ["n1", "n2"]
    assert sim.now < 1010


def test_gangs_go_oldest_first_and_later_tasks_do_not_starve_them(sim):
    sim.submit(seconds=1)
    first, second, later = sim.client.gang(ALL, seconds=1), sim.client.gang(["n1", "n2"]), sim.client.map(20, seconds=1)
    sim.settle()
    assert sim.starts(first[0])[0].at < sim.starts(second[0])[0].at
    assert all(sim.starts(task)[0].at > sim.outcome(first[0]).at for task in later)


def test_a_gang_that_cannot_fit_is_invalid(sim):
    assert sim.outcome(sim.client.gang(ALL, cpus=2)[0]).error.message == "the gang needs 4 CPUs, and n1 has 2"


def test_a_failed_rank_is_the_one_cause_and_the_next_gang_works(sim):
    slow = Script(seconds=60)
    gang = sim.client.gang(ALL, scripts=[slow, Script(raises=1), slow, slow])
    assert endings(sim, gang) == [("PeerFailed", True), ("ValueError", False), *[("PeerFailed", True)] * 2]
    assert sim.outcome(gang[3]).error.message.startswith("rank 1 (task 1.2 on n1) failed")
    assert endings(sim, sim.client.gang(ALL)) == ["done"] * 4


def test_a_dead_node_aborts_its_gang_with_that_cause(sim):
    gang = sim.client.gang(ALL, seconds=60)
    sim.crash(sim.node_of(gang[3]))
    assert endings(sim, gang) == [*[("PeerFailed", True)] * 2, *[("WorkerLost", False)] * 2]


def test_a_rank_does_not_wait_for_ever_for_one_that_returned_and_was_then_lost(sim):
    gang = sim.client.gang(["n1", "n2", "n1"], scripts=[Script(), Script(), Script(seconds=3)])
    sim.run(1)
    sim.restart("n2")
    assert sim.outcome(gang[2]).error.message == "cannot take a rank's data: n2 no longer has it"


def test_a_rank_that_has_all_that_it_needs_outlives_the_node_of_one_that_returned(sim):
    gang = sim.client.gang(["n2", "n1", "n1"], scripts=[Script(), Script(lingers=3), Script()])
    sim.run(1)
    sim.restart("n2")
    assert endings(sim, gang) == ["done"] * 3


def test_the_messages_of_a_gang_are_removed_even_if_the_order_to_do_so_is_lost(sim):
    gang = sim.client.gang(["n2", "n1", "n1"], scripts=[Script(), Script(lingers=1), Script()])
    sim.run(0.9)
    sim.cut("head", "n2")
    assert endings(sim, gang) == ["done"] * 3
    assert sim.process("n2").keys()
    sim.heal()
    sim.until(lambda: not sim.process("n2").keys(), within=10)


def test_a_gang_is_retried_whole(sim):
    gang = sim.client.gang(ALL, scripts=[Script(size=MIB)] * 3 + [Script(seconds=1, raises=1)], retries=1)
    sim.settle()
    assert [(sim.outcome(rank).state, len(sim.starts(rank))) for rank in gang] == [("done", 2)] * 4
    assert len(sim.process("n1").store) == 2


def test_every_rank_of_a_gang_whose_input_failed_has_the_original_error(sim):
    assert endings(sim, sim.client.gang(ALL, sim.submit(seconds=1, raises=1))) == [("ValueError", True)] * 4


def test_a_gang_outlives_the_head(sim):
    gang = sim.client.gang(ALL, scripts=[Script(size=MIB)] * 3 + [Script(seconds=5)])
    sim.run(1)
    sim.restart("head")
    assert endings(sim, gang) == ["done"] * 4
    assert sim.fetch(gang[0]).size == MIB
    assert [len(sim.starts(rank)) for rank in gang] == [1] * 4


def test_a_gang_whose_orders_never_left_the_head_still_runs(sim):
    sim.head.dies_before = "flush"
    gang = sim.client.gang(ALL)
    sim.until(lambda: not sim.head.alive)
    sim.restart("head")
    assert [(sim.outcome(rank).state, sim.outcome(rank).attempts) for rank in gang] == [("done", 1)] * 4


def test_a_stream_runs_in_order_on_one_worker_and_streams_overlap(sim):
    a, b = sim.client.map(3, seconds=1, stream="a"), sim.client.map(3, seconds=1, stream="b")
    assert sim.why(a[2]) == "stream 'a' runs task 1.1 first"
    assert sim.until(lambda: not sim.client.awaited) < 3.1
    assert len({worker_of(sim, task) for task in a}) == 1
    assert len({worker_of(sim, task) for task in a + b}) == 2
    assert sorted(a, key=lambda task: sim.starts(task)[0].at) == a


def test_a_failure_cancels_what_is_behind_it_in_its_stream_but_not_what_comes_later(sim):
    tasks = [sim.submit(stream="a"), sim.submit(raises=1, stream="a"), sim.submit(stream="a")]
    assert endings(sim, tasks) == ["done", ("ValueError", False), ("Cancelled", True)]
    assert endings(sim, [sim.submit(stream="a")]) == ["done"]


def test_a_stream_moves_when_its_node_dies(sim):
    tasks = sim.client.map(3, seconds=1, stream="a")
    sim.crash(sim.node_of(tasks[0]))
    assert endings(sim, tasks) == ["done"] * 3


def test_command_line_jobs_share_a_stream_however_long_they_are():
    sim = Simulation(thorough=False)
    jobs = sim.submit_job(6000, seconds=1, raises=1, stream="a"), sim.submit_job(1, stream="a")
    sim.settle()
    assert [sim.journal.job(job).counts for job in jobs] == [(0, 0, 0, 1, 5999), (0, 0, 0, 0, 1)]


def test_each_client_has_its_own_streams(sim):
    sim.submit(seconds=60, stream="a")
    other = sim.connect().submit(stream="a")
    assert sim.until(lambda: sim.starts(other)) < 1


def test_calls_that_take_a_resident_value_run_beside_it(sim):
    state = sim.submit(resident=True, on=3)
    assert {worker_of(sim, task) for task in sim.client.map(5, state, seconds=0.1)} == {3}
    assert worker_of(sim, sim.client.gang(["n2"], state)[0]) == 3
    assert worker_of(sim, sim.submit(sim.client.per_worker(ALL, state))) == 3


def test_an_option_that_contradicts_a_resident_input_is_invalid(sim):
    error = sim.outcome(sim.submit(sim.submit(resident=True, on=3), on="n1")).error
    assert error.message == "resident value 1.1:0 lives on worker 3, but the task must also run on n1"


def test_a_resident_value_is_lost_with_its_runner_and_the_crash_is_the_cause(sim):
    state = sim.submit(resident=True)
    assert endings(sim, [sim.submit(state, crashes=1)]) == [("WorkerLost", False)]
    assert "it was resident there" in sim.outcome(sim.submit(state)).error.message


def test_a_pure_resident_value_is_built_afresh(sim):
    state = sim.submit(resident=True, pure=True, on=3)
    assert endings(sim, [sim.submit(state)]) == ["done"]
    sim.restart("n2")
    assert endings(sim, [sim.submit(state)]) == ["done"]
    assert len(sim.starts(state)) == 2


def test_a_per_worker_value_is_used_only_where_it_exists_and_freed_when_dropped(sim):
    shard = sim.client.per_worker([0, 3])
    assert {worker_of(sim, task) for task in sim.client.map(6, shard, seconds=0.1)} == {0, 3}
    assert sim.process("n2").keys()
    sim.client.release(shard)
    sim.settle()
    assert sim.process("n1").keys() == sim.process("n2").keys() == []


def test_only_the_member_of_a_pack_that_a_worker_uses_travels():
    sim = Simulation(nodes=3, workers=1)
    packed = sim.client.pack({worker: sim.client.put(MIB) for worker in range(3)})
    assert endings(sim, sim.client.gang(range(3), packed)) == ["done"] * 3
    sim.run(0.1)  # The messages between the ranks are removed.
    assert [len(sim.process(node).store) for node in sim.machines] == [1, 1, 1]
