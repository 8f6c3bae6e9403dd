"""The rules of `after`."""

import random
import time
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.jobs import dependencies
from broker.jobs.dependencies import Graph
from broker.messages.job import After
from broker.messages.states import State


def run(order, parents, batch=1, end=lambda job: State.COMPLETED):
    """Feed the jobs in as the planner does, run each when it is free, and return how each ended."""
    graph, states = Graph(600), {}

    def settle():
        for (_, job), outcome in graph.settled():
            assert not states[job].final
            states[job] = outcome.state if outcome else end(job)
            graph.seen(("t", job), states[job])

    for start in range(0, len(order), batch):
        arrivals = order[start : start + batch]
        for job in arrivals:
            states[job] = State.WAITING if parents[job] else end(job)
            if parents[job]:
                graph.add(("t", job), [After(job_id=name, on=on) for name, on in parents[job]], 0)
        for job in arrivals:
            for name in (job, *(name for name, _ in parents[job])):
                if name in states:
                    graph.seen(("t", name), states[name])
        graph.reject_cycles(surely=start + batch >= len(order))
        settle()
    assert not len(graph)
    return states


@pytest.mark.parametrize("state", [state for state in State if state.final])
def test_a_dependent_runs_only_if_its_parents_end_meets_its_condition(state):
    parents = {"p": [], **{on: [("p", on)] for on in ("completed", "failed", "ended")}}
    ends = run(list(parents), parents, end=lambda job: state if job == "p" else State.COMPLETED)
    assert {on for on in parents if on != "p" and ends[on] is State.COMPLETED} == {
        "ended",
        state,
    } & parents.keys()


@given(st.lists(st.sets(st.integers(0, 7), max_size=2), min_size=8, max_size=8), st.permutations(range(8)))
def test_exactly_the_jobs_with_no_cycle_above_them_run(edges, order):
    def above(job):
        found, todo = set(), set(edges[job])
        while todo:
            found |= todo
            todo = {parent for it in todo for parent in edges[it]} - found
        return found

    looped = {job for job in range(8) if job in above(job)}
    parents = {str(job): [(str(it), "completed") for it in sorted(edges[job])] for job in range(8)}
    for batch in (1, 3, 8):
        ends = run([str(job) for job in order], parents, batch)
        for job in range(8):
            assert (ends[str(job)] is State.COMPLETED) == looped.isdisjoint(above(job))
            assert ends[str(job)] is not State.REJECTED or job in looped


def test_only_a_parent_that_is_still_absent_expires():
    graph = Graph(10)
    for child, parent, since in (("a", "absent", 0), ("b", "absent", 5), ("c", "slow", 0)):
        graph.add(("t", child), [After(job_id=parent)], since)
    overdue = graph.overdue(12)
    graph.seen(("t", "slow"), State.RUNNING)
    graph.seen(("other tenant", "absent"), State.COMPLETED)
    graph.expire(overdue, 12)
    assert [(key[1], outcome.state) for key, outcome in graph.settled()] == [("a", State.REJECTED)]


@pytest.mark.parametrize("arrival", ["forwards", "backwards", "shuffled"])
def test_ten_thousand_jobs_cost_time_in_proportion_to_their_edges(arrival):
    def seconds(size):
        parents = {str(n): [(str(it), "completed") for it in {n - 1, n // 2} if n] for n in range(size)}
        order = list(parents)[1:][:: -1 if arrival == "backwards" else 1]
        if arrival == "shuffled":
            random.Random(1).shuffle(order)
        began = time.process_time()
        ends = run([*order, "0"], parents, batch=10, end=lambda _: State.FAILED)
        assert sum(state is State.CANCELLED for state in ends.values()) == size - 1
        return time.process_time() - began

    # Ten times the edges. Quadratic growth would make it a hundred.
    assert seconds(10_000) < 30 * seconds(1000) + 0.2


@given(
    st.lists(st.sets(st.integers(0, 5), max_size=2), min_size=8, max_size=8),
    st.permutations(range(8)),
    st.sampled_from(["completed", "failed", "ended"]),
)
def test_barriers_change_no_outcome(edges, order, on):
    parents = {str(job): [(str(it), on) for it in sorted(edges[job])] for job in range(8)}

    def ends(barrier_from):
        with mock.patch.object(dependencies, "_BARRIER_FROM", barrier_from):
            return run([str(job) for job in order], parents, batch=8)

    assert ends(1) == ends(99)


def test_a_stage_after_another_costs_the_sum_of_their_sizes():
    graph, after = Graph(600), [After(job_id=f"p{n}") for n in range(1000)]
    looked_up = [key for n in range(70) for key in graph.add(("t", f"c{n}"), after[n:] + after[:n], 0)]
    assert (len(looked_up), graph._edges["t"]) == (1000, 1070)
    assert graph.awaited(("t", "c9")) == "waits for p0, p1, p2, p3, p4 and 995 more"
    for key in looked_up:
        assert not list(graph.settled())
        graph.seen(key, State.COMPLETED)
    assert list(graph.settled()) == [(("t", f"c{n}"), None) for n in range(70)]
    assert (len(graph), graph._edges["t"]) == (0, 0)


def test_each_job_at_a_barrier_waits_its_own_time_for_an_absent_parent():
    graph, after = Graph(10), [After(job_id=f"p{n}") for n in range(20)]
    graph.add(("t", "early"), after, 0)
    graph.add(("t", "late"), after, 5)
    for now, expired in ((12, ["early"]), (14, []), (15, ["late"])):
        graph.expire(graph.overdue(now), now)
        assert [key[1] for key, _ in graph.settled()] == expired
    assert not len(graph)


def test_a_tenant_with_too_many_edges_is_refused_and_others_are_not(monkeypatch):
    monkeypatch.setattr(dependencies, "MAX_EDGES", 3)
    graph = Graph(10)
    for key in (("t", "a"), ("t", "b"), ("other", "b")):
        graph.add(key, [After(job_id="p"), After(job_id="q")], 0)
    assert [(key, outcome.state) for key, outcome in graph.settled()] == [(("t", "b"), State.REJECTED)]
