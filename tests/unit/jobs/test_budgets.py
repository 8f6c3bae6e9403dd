"""What a job counts for in a budget, and when periods turn."""

from datetime import datetime

import pytest

from broker.config import Budget
from broker.jobs import budgets
from broker.jobs.budgets import HOUR, Charge, Size
from broker.messages.records import Record
from tests.support import records


@pytest.mark.parametrize(
    ("per", "now", "since", "until"),
    [
        ("month", "2027-12-31T23:59:59Z", "2027-12-01", "2028-01-01"),
        ("month", "2028-02-01T00:30:00+01:00", "2028-01-01", "2028-02-01"),
        ("quarter", "2027-05-31T12:00:00Z", "2027-04-01", "2027-07-01"),
        ("year", "2028-02-29T12:00:00Z", "2028-01-01", "2029-01-01"),
        ("week", "2027-01-03T12:00:00Z", "2026-12-28", "2027-01-04"),
        ("day", "2027-01-03T00:00:00Z", "2027-01-03", "2027-01-04"),
    ],
)
def test_periods_follow_the_calendar_in_utc(per, now, since, until):
    found = budgets.period(per, datetime.fromisoformat(now).timestamp())
    assert found == tuple(datetime.fromisoformat(f"{day}T00:00Z") for day in (since, until))


def test_an_array_counts_every_task_unless_it_waits():
    _, job = records.accepted()
    assert budgets.charge(job, [job], Size(4, 1, 60, tasks=10), 0) == (2400, 600)
    assert budgets.charge(job, [job], Size(4, 1, 60, tasks=10), 0, waits=True) == (0, 0)


def test_the_schedulers_figures_win_and_a_job_without_a_limit_counts_by_the_hour():
    _, job = records.queued()
    job.latest.started_at = 1
    assert budgets.charge(job, [job], Size(1, 0), 2.5 * HOUR).core == 3 * HOUR
    job.latest.record = Record(cpus=64, walltime_seconds=HOUR)
    assert budgets.charge(job, [job], Size(1, 0, 60), 10).core == 64 * HOUR


def test_a_spent_resource_keeps_back_only_the_jobs_that_need_it():
    status = budgets.status(Budget(core_hours=0.3, gpu_hours=1), 0, Charge(0, 2 * HOUR), Charge())
    tenth = Charge(0.1 * HOUR)
    decision = budgets.decide(status, {1: Charge(1, 1), 2: tenth, 3: Charge(HOUR), 4: tenth, 5: tenth})
    assert (decision.approved, list(decision.refused), decision.exhausted) == (
        [2, 4, 5],
        [1, 3],
        {"gpu_hours"},
    )
    assert budgets.thresholds(status.core_hours, False) == [80, 100]
