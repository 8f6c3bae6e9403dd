"""Caps and pieces, driven through the rules against a scheduler that only counts."""

import math
import random

import pytest

from broker.jobs import endings, pieces, submissions
from broker.jobs.caps import ArrayLimits, QueueCap, SubmitLimits
from broker.jobs.evidence import Accepted
from broker.jobs.model import Numbering, Outcome
from broker.jobs.pacing import idle_interval, submit_budget
from broker.messages.states import State
from tests.support.records import accepted, send


def sweep(seed, tasks, throttle, cap):
    """Returns the indexes in the order in which they were sent, and how many could run at each step."""
    table, job = accepted()
    rng, whole, sent, running = random.Random(seed), range(5, 5 + tasks), [], []
    while not job.outcome:
        while submissions.sendable(job) or pieces.has_more(table, job):
            allocation = submissions.next_allocation(table, job, "work")
            room = pieces.Room(tasks=cap - pieces.in_scheduler(table, job), largest=cap, max_index=math.inf)
            if not pieces.cut(table, job, allocation, whole, throttle, room):
                pieces.put_back(table, job, allocation)
                break
            sent += allocation.indexes or whole
            send(table, job, Numbering(), whole)
            submissions.apply_result(table, job, allocation, Accepted(allocation.uid), 60, first_send=True)
        assert pieces.in_scheduler(table, job) <= cap
        startable = [
            task
            for one in job.open_allocations
            for task, _ in table.live_attempts(job, one)[: one.max_running or throttle]
        ]
        running.append(len(startable))
        for task in rng.sample(startable, rng.randint(1, len(startable))):
            endings.end(table, job, task, Outcome(State.FAILED))
    return sent, running


@pytest.mark.parametrize("seed", range(40))
def test_each_task_is_sent_once_and_the_throttle_is_kept_and_used(seed):
    rng = random.Random(seed)
    tasks, throttle, cap = rng.randint(1, 150), rng.choice([None, 1, 4, 13]), rng.choice([1, 8, 50])
    sent, running = sweep(seed, tasks, throttle, cap)
    assert sent == list(range(5, 5 + tasks))
    assert max(running) == min(tasks, cap, throttle or cap)


def fill(cap, real, queued, now):
    """Submit while the cap allows it. Returns how many are then queued, and whether one was refused."""
    while True:
        cap.test(queued, now)
        if cap.limit is not None and queued >= cap.limit:
            return queued, False
        if queued >= real:
            cap.refused(queued, 1, "full", now)
            return queued, True
        queued += 1
        cap.accepted(queued)


def test_a_cap_that_is_not_shown_is_kept_full_with_few_refusals():
    cap, queued, refusals = QueueCap(60), 0, 0
    for second in range(0, 2500, 5):  # One job ends at each step, so 500 pass through.
        queued, refused = fill(cap, 8, max(0, queued - 1), second)
        refusals += refused
        assert queued == 8
    assert refusals <= 12


def test_room_that_other_jobs_leave_is_found_but_a_shown_cap_is_never_tested():
    cap = QueueCap(60)
    cap.shown = 100
    assert fill(cap, 3, 0, 0) == (3, True)
    assert fill(cap, 100, 3, 1) == (3, False)
    assert fill(cap, 100, 3, 6) == (100, False)
    assert fill(cap, 100, 100, 10_000) == (100, False)


def test_array_limits_are_learnt_by_halving_and_forgotten_later():
    limits, shown = ArrayLimits(), SubmitLimits()
    assert limits.refused(size=10, highest=5000, now=0)
    assert limits.within(shown, 0) == (math.inf, 4999)
    assert limits.refused(size=100, highest=99, now=0)
    assert limits.within(shown, 0) == (50, 49)
    assert not limits.refused(size=1, highest=0, now=0)
    assert limits.within(SubmitLimits(array_size=70, max_index=69), 4000) == (70, 69)


def test_a_slow_rate_allows_no_burst():
    budget = submit_budget(6, 0)
    budget.take(0)
    assert budget.until(1, 0) == pytest.approx(10)
    assert budget.tokens(1000) == 1


def test_a_day_in_the_queue_costs_few_listings():
    now = listings = 0
    while now < 86400:
        now, listings = now + idle_interval(now, 0.5, 300), listings + 1
    assert listings < 450
