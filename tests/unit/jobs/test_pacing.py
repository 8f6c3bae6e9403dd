from hypothesis import given
from hypothesis import strategies as st

from broker.jobs.model import JobRecord
from broker.jobs.pacing import DeferredJobs, PollTimes, TokenBucket
from broker.jobs.phases import Phase
from broker.messages.states import State
from broker.round_robin import RoundRobinQueue


def job(tenant="t"):
    fields = {"uid": "u", "job_id": "j", "accepted_at": 0, "site": "s"}
    return JobRecord(tenant=tenant, state=State.WAITING, phase=Phase.READY, **fields)


@given(st.lists(st.floats(0, 20), min_size=1, max_size=200))
def test_no_minute_holds_more_than_the_budget_and_its_burst(gaps):
    budget, now, used = TokenBucket(12, 0), 0.0, []
    for gap in gaps:
        now += gap
        used.append(now + budget.take(now))

    assert max(sum(start <= at < start + 59.9 for at in used) for start in used) <= 12 + TokenBucket.BURST


def test_polls_at_leisure_leave_tokens_for_a_job_that_ends():
    budget = TokenBucket(12, 0)
    times, now = PollTimes(30, budget, 0), 0.0
    for _ in range(50):
        times.look_soon(now)
        now += times.wait(now)
        times.began(now)
        budget.take(now)

    assert times.wait(now) > 0
    times.hurry(now)
    assert times.wait(now) == 0


def test_polls_for_early_ends_leave_tokens_for_the_last_and_still_come_at_the_full_rate():
    budget = TokenBucket(12, 0)
    times, now = PollTimes(30, budget, 0), 0.0
    for _ in range(30):
        times.hurry(now, sparing=True)
        assert times.wait(now) <= budget.interval
        now += times.wait(now)
        times.began(now)
        budget.take(now)

    for _ in range(TokenBucket.RESERVE):
        times.hurry(now)
        assert times.wait(now) == 0
        times.began(now)
        budget.take(now)


def test_tenants_take_turns():
    turns = RoundRobinQueue()
    for tenant in "aaaabbc":
        turns.push(job(tenant))

    assert "".join(turns.pop().tenant for _ in range(7)) == "abcabaa"


def test_a_limit_costs_few_submissions_however_many_jobs_wait_and_each_success_lets_two_go():
    deferred, tried = DeferredJobs(60), 0
    for number in range(1000):
        deferred.add(job(), f"limit hit by {number}", 0)
    for now in range(600):
        for released in list(deferred.release(now)):
            tried += 1
            deferred.add(released, "limit hit by 1", now)
    deferred.passed("limit hit by 7")

    assert 5 < tried < 20
    assert len(list(deferred.release(600))) == 2
