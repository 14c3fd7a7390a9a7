"""How long a value lives, and what happens when it is lost."""

from clusterctl.base.limits import MIB
from clusterctl.protocol.client import Hold, Remove
from clusterctl.protocol.ids import task_id
from clusterctl.protocol.stored import KEPT


def stored(sim):
    sim.settle()
    sim.run(0.1)
    return sum(len(sim.store_of(place)) for place in ("head", *sim.machines))


def lose(sim, node):
    sim.settle()
    sim.restart(node)
    sim.run(0.5)


def test_a_value_is_freed_everywhere_with_its_last_reference(sim):
    value = sim.submit(size=MIB, on="n1")
    sim.submit(value, on="n2")
    assert stored(sim) == 2
    sim.client.release(value)
    assert stored(sim) == 0


def test_a_queued_task_holds_its_inputs(sim):
    value = sim.submit(size=MIB)
    reader = sim.submit(value, sim.submit(seconds=5))
    sim.client.release(value)
    assert sim.outcome(reader).state == "done"
    assert stored(sim) == 0


def test_dropping_a_handle_does_not_cancel_its_task(sim):
    task = sim.submit(seconds=5, size=MIB)
    sim.client.release(task)
    assert sim.outcome(task).state == "done"
    assert stored(sim) == 0


def test_outputs_are_freed_one_by_one(sim):
    first = sim.submit(size=MIB, outputs=3)
    assert stored(sim) == 2
    sim.client.release(first)
    assert stored(sim) == 1
    assert sim.fetch(first + 2).size == MIB


def test_a_clients_work_ends_with_it_except_what_it_kept(sim):
    dropped, needed, abandoned = sim.submit(size=MIB), sim.submit(seconds=5), sim.submit(seconds=60)
    kept = sim.submit(needed, size=MIB)
    sim.client.link.ask(Hold(kept, KEPT))
    sim.outcome(dropped)
    sim.client.close()
    assert [sim.outcome(task).state for task in (needed, kept, abandoned)] == ["done", "done", "cancelled"]
    assert stored(sim) == 1


def test_a_failed_handle_gives_all_who_depend_on_it_the_first_error(sim):
    root = sim.submit(raises=1)
    leaf = sim.submit(sim.submit(root), sim.submit(seconds=60))
    error = sim.outcome(leaf).error
    assert (error.type, error.task, error.derived, sim.starts(leaf)) == ("ValueError", root, True, [])
    assert sim.now < 1010


def test_a_lost_value_that_no_one_has_read_is_computed_again_on_demand(sim):
    value = sim.submit(size=MIB, on="n1")
    lose(sim, "n1")
    assert len(sim.starts(value)) == 1
    assert sim.outcome(sim.submit(value)).state == "done"
    assert sim.outcome(value).history == ["value lost", "recomputed"]


def test_a_fetch_from_a_silent_node_ends_as_soon_as_that_is_declared_dead(sim):
    value = sim.submit(size=MIB)
    sim.settle()
    sim.isolate(sim.ran_on(value)[0])
    began = sim.now
    sim.fetch(value)
    assert len(sim.ran_on(value)) == 2
    assert sim.now - began < sim.state.settings.dead_after + 2


def test_a_lost_value_that_was_read_is_lost_for_good_even_to_a_later_head(sim):
    value = sim.submit(size=MIB, on="n1")
    sim.submit(value, on="n1")
    lose(sim, "n1")
    sim.restart("head")
    error = sim.outcome(sim.submit(value)).error
    assert (error.type, error.node) == ("HandleLost", "n1")
    assert error.message.startswith("handle 1.1:0 was lost because n1 was restarted; it had been read")


def test_a_pure_value_is_computed_again_from_inputs_that_were_long_dropped(sim):
    source = sim.client.put(MIB)
    first = sim.submit(source, size=MIB, pure=True, on="n1")
    second = sim.submit(first, size=MIB, pure=True, on="n1")
    sim.submit(second, on="n1")
    sim.client.release(source, first)
    lose(sim, "n1")
    assert sim.fetch(second).size == MIB
    assert [len(sim.starts(task)) for task in (first, second)] == [2, 2]


def test_an_at_most_once_task_is_not_run_again_for_its_value(sim):
    value = sim.submit(size=MIB, at_most_once=True, on="n1")
    lose(sim, "n1")
    assert sim.fetch(value).message.endswith("its task cannot be run again")


def test_one_copy_is_enough(sim):
    value = sim.submit(size=MIB, on="n1")
    sim.submit(value, on="n2")
    lose(sim, "n1")
    assert (sim.fetch(value).size, len(sim.starts(value))) == (MIB, 1)


def test_a_node_that_was_only_cut_off_brings_its_values_back(sim):
    value = sim.submit(size=MIB, at_most_once=True, on="n1")
    sim.settle()
    sim.isolate("n1")
    sim.until(lambda: sim.state_of("n1") == "dead")
    sim.heal()
    sim.until(sim.healthy)
    assert sim.fetch(value).size == MIB


def test_a_draining_node_hands_over_its_values(sim):
    value = sim.submit(size=MIB, at_most_once=True, on="n1")
    sim.remove_node(sim.node_of(value))
    sim.until(lambda: "n1" not in sim.machines)
    assert sim.outcome(sim.submit(value)).state == "done"


def test_a_command_line_jobs_values_stay_until_it_is_removed(sim):
    job = sim.submit_job(3, size=MIB)
    assert stored(sim) == 3
    sim.restart("head")
    assert sim.outcome(sim.submit(task_id(job, 2), on=sim.node_of(task_id(job, 2)))).state == "done"
    sim.ask(Remove(job, ()))
    assert stored(sim) == 0


def test_a_chain_of_short_calls_is_sent_ahead_until_a_link_fails(sim):
    links = [sim.submit(seconds=0.0001)]
    for n in range(40):
        links.append(sim.submit(links[-1], seconds=0.0001, raises=int(n == 30)))
    assert sim.outcome(links[-1]).error.task == links[31]
    assert sim.starts(links[30])[0].at - sim.starts(links[10])[0].at < 21 * 0.0001
    assert [len(sim.starts(link)) for link in links] == [1] * 32 + [0] * 9
