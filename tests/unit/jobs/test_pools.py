"""Packing, scaling and the causes of endings, driven through the rules as the feeder drives them."""

import itertools

import pytest
from more_itertools import consume

from broker.config import Cluster, Pool, Site
from broker.executors.pooling import size_of
from broker.jobs import allocations, endings, polls, submissions
from broker.jobs.evidence import Exit, SchedulerRow, SchedulerState
from broker.jobs.model import BROKER, IN_POOL, JobRecord, Layout, Outcome, Paths, Share
from broker.jobs.phases import Phase
from broker.jobs.pools import intake, packing, progress, scaling
from broker.jobs.pools.state import Pools
from broker.jobs.runner_records import Began, Exited, Started
from broker.jobs.table import JobTable
from broker.messages.job import Job
from broker.messages.records import Record, Usage
from broker.messages.states import Reason, State

SITE = Site("a", "a", Cluster(scheduler="slurm", host="h"))
POOL = Pool(cpus=4, memory="4G", gpus=2, walltime="1h", max_allocations=3)
SIZE = size_of("p", POOL)


class Bench:
    def __init__(self):
        self.now, self._numbers = 1000.0, itertools.count(1)
        self.table = JobTable(lambda: self.now)
        self.pools = Pools(self.table)
        self.scaler = scaling.Scaler(self.pools, SIZE, POOL)

    def job(self, cpus=1, walltime=60, **more):
        pk = next(self._numbers)
        about = {"tenant": "t", "job_id": f"j{pk}", "uid": f"{pk:016x}", "accepted_at": pk, "site": "a"}
        self.table.add(job := JobRecord(pk=pk, state=State.ACCEPTED, phase=Phase.READY, **about))
        allocation = submissions.next_allocation(self.table, job, "/")
        submissions.begin(self.table, job, allocation, Job(script="true"), Layout(Paths("/", "o", "e")), 0)
        intake.set_share(allocation, Share("p", cpus, walltime, **more), None)
        allocations.adopt(self.table, job, allocation, IN_POOL)
        consume(progress.review(self.pools, job))
        return job

    def runner(self, began=True, polled=True):
        pk = next(self._numbers)
        job = intake.new_allocation(f"{pk:016x}", SITE, self.now, SIZE)
        job.pk = pk
        self.table.add(job)
        self.pools.add_runner(job)
        if began:
            allocations.adopt(self.table, job, allocations.add(self.table, job), str(pk))
            self.table.move(job, job, State.RUNNING)
            self.log(self.pools.runners[job.uid], Began(self.now, 0, "n1"))
            if polled:
                self.poll(self.pools.runners[job.uid], SchedulerState.RUNNING)
        return self.pools.runners[job.uid]

    def poll(self, runner, state):
        record = Record(queue="batch", account="physics")
        row = SchedulerRow(native_id=runner.job.native_id, tag=runner.uid, state=state, record=record)
        polls.apply_poll(self.table, self.table.begin_poll(), self.now, {runner.uid: [row]}, None, 120)
        progress.complete_records(self.pools, runner)
        progress.follow_suspension(self.pools, runner)

    def log(self, runner, *records):
        progress.apply_log(self.pools, runner, records, 0, 0)

    def work(self, job):
        return self.pools.work[job.uid, None]

    def start(self, *jobs):
        for work in map(self.work, jobs):
            self.log(work.runner, Started(work.key, self.now))

    def exit(self, job, code=0, **how):
        work = self.work(job)
        self.log(work.runner, Exited(work.key, Exit(code, self.now, **how), Usage(elapsed_seconds=10)))
        self.conclude()

    def conclude(self):
        consume(progress.conclusion_steps(self.pools, progress.find_endings(self.pools), None))

    def assign(self):
        packing.assign(self.pools, "p", self.now)

    def end(self, runner, outcome):
        endings.end(self.table, runner.job, runner.job, outcome)
        progress.wind_down(self.pools, runner)
        self.now += 200
        progress.note_read(runner, self.now, 120)
        self.conclude()

    def wanted(self):
        return self.scaler.step(self.now)


@pytest.fixture
def bench():
    return Bench()


def assigned(runner):
    return [work.job for work in runner.work.values()]


def test_free_room_is_used_before_any_backlog_in_whichever_resource_runs_out(bench):
    first, second = bench.runner(), bench.runner()
    jobs = [bench.job(gpus=2), bench.job(gpus=1), bench.job(memory=SIZE.memory), bench.job(memory=1)]
    bench.assign()
    assert (assigned(first), assigned(second)) == (jobs[::2], jobs[1::2])


def test_no_small_job_gets_ahead_of_a_large_one_that_came_before_it(bench):
    runner = bench.runner()
    jobs = [*(bench.job() for _ in range(10)), bench.job(cpus=4), *(bench.job() for _ in range(30))]
    order = []
    while len(order) < len(jobs):
        bench.assign()
        assert len(runner.work) <= 8  # Long jobs are fed only a little ahead.
        order.append(first := assigned(runner)[0])
        bench.start(first)
        bench.now += 5
        bench.exit(first)
    assert order == jobs


def test_the_backlog_grows_with_the_rate_of_starts(bench):
    runner, jobs = bench.runner(), [bench.job() for _ in range(300)]
    for job in jobs[:100]:
        bench.assign()
        bench.start(job)
        bench.exit(job)
    bench.assign()
    assert len(runner.backlog) == 200


def test_a_job_that_is_too_long_for_the_time_left_gets_a_new_allocation_and_lets_others_by(bench):
    runner = bench.runner()
    bench.now += 3000
    _, short = bench.job(walltime=1000), bench.job()
    bench.assign()
    assert (assigned(runner), bench.wanted()) == ([short], 1)
    bench.start(short)
    bench.exit(short)
    bench.wanted()
    assert runner.dismissed


def test_work_that_waits_behind_long_jobs_moves_to_a_runner_with_room_as_the_same_attempt(bench):
    bench.runner()
    jobs = [bench.job(cpus=4) for _ in range(2)]
    bench.assign()
    bench.start(jobs[0])
    idle = bench.runner()
    bench.now += 5
    packing.rebalance(bench.pools, "p", bench.now)
    (work,) = bench.pools.recalls.values()
    progress.apply_lock(bench.pools, work, 1, BROKER)
    consume(progress.review(bench.pools, jobs[1]))
    bench.assign()
    assert (assigned(idle), bench.work(jobs[1]).key.number, len(jobs[1].attempts)) == ([jobs[1]], 2, 1)


@pytest.mark.parametrize(
    ("count", "share", "wanted"),
    [(0, {}, 0), (4, {}, 1), (5, {}, 2), (2, {"cpus": 3}, 2), (3, {"gpus": 1}, 2), (500, {}, 3)],
)
def test_allocations_are_asked_for_in_proportion_to_the_work(bench, count, share, wanted):
    for _ in range(count):
        bench.job(**share)
    assert bench.wanted() == wanted


def test_queued_allocations_are_withdrawn_once_they_are_not_needed(bench):
    running, needed, surplus = bench.runner(), bench.runner(began=False), bench.runner(began=False)
    for _ in range(5):
        bench.job()
    bench.assign()
    assert (bench.wanted(), surplus.job.state) == (0, State.ACCEPTED)
    bench.now += scaling.WITHDRAW_AFTER
    assert bench.wanted() == 0
    assert [one.job.cancelling for one in (running, needed, surplus)] == [False, False, True]


def test_a_pool_whose_allocations_fail_waits_ever_longer_until_one_works(bench):
    job, pauses = bench.job(), []
    for _ in range(10):
        runner = bench.runner(began=False)
        endings.end(bench.table, runner.job, runner.job, Outcome(State.REJECTED, message="no such account"))
        bench.scaler.ended(bench.pools.runners.pop(runner.uid))
        began = bench.now
        while not bench.wanted():
            bench.now += 1
        pauses.append(bench.now - began)
    assert pauses == [0, 5, 10, 20, 40, 80, 160, 320, 600, 600]
    assert "no such account" in bench.scaler.info(POOL.describe("p")).problem
    bench.runner()
    bench.assign()
    bench.start(job)
    bench.exit(job)
    bench.wanted()
    assert bench.scaler.info(POOL.describe("p")).problem is None


@pytest.mark.parametrize(
    ("end", "state", "reason"),
    [
        (Outcome(State.FAILED, reason=Reason.NODE_FAILURE), State.FAILED, "node_failure"),
        (Outcome(State.FAILED, reason=Reason.PREEMPTED), State.FAILED, "preempted"),
        (Outcome(State.FAILED, reason=Reason.OUT_OF_MEMORY), State.FAILED, "out_of_memory"),
        (Outcome(State.FAILED, 137, 9, Reason.SIGNAL), State.FAILED, "signal"),
        (Outcome(State.CANCELLED), State.CANCELLED, None),
        (Outcome(State.LOST), State.LOST, None),
    ],
)
def test_running_jobs_take_the_cause_of_their_allocations_end_and_the_others_are_taken_back(
    bench, end, state, reason
):
    runner = bench.runner()
    done, silent, warned, killed, waiting = jobs = [bench.job() for _ in range(5)]
    bench.assign()
    bench.start(*jobs[:4])
    bench.exit(done)
    bench.exit(warned, 0, told_to_stop=True)
    bench.exit(killed, 143, killed=True)
    assert [job.state for job in jobs[:4]] == [State.COMPLETED, *[State.RUNNING] * 3]
    bench.end(runner, end)
    assert {(job.state, job.outcome.reason) for job in (silent, warned, killed)} == {(state, reason)}
    assert (warned.outcome.exit_code, waiting.state) == (None, State.QUEUED)
    assert list(bench.pools.recalls.values()) == [bench.work(waiting)]


def test_a_job_that_is_killed_in_a_healthy_allocation_fails_by_itself(bench):
    bench.runner()
    job = bench.job()
    bench.assign()
    bench.exit(job, 139, killed=True)
    bench.now += 2
    bench.conclude()
    assert (job.state, job.outcome.reason, job.outcome.signal) == (State.FAILED, "signal", 11)


def test_jobs_are_suspended_while_their_allocation_is(bench):
    runner = bench.runner()
    early, late, waiting = jobs = [bench.job() for _ in range(3)]
    bench.assign()
    bench.start(early)
    bench.poll(runner, SchedulerState.SUSPENDED)
    bench.start(late)  # Its line in the log was slow to show.
    progress.follow_suspension(bench.pools, runner)
    assert [job.state for job in jobs] == [State.SUSPENDED, State.SUSPENDED, State.QUEUED]
    bench.poll(runner, SchedulerState.RUNNING)
    assert (early.state, late.state, waiting.state) == (State.RUNNING, State.RUNNING, State.QUEUED)


def test_a_job_that_starts_before_its_allocations_id_is_known_gets_it_from_the_first_poll(bench):
    runner, job = bench.runner(began=False), bench.job()
    allocation = allocations.add(bench.table, runner.job)
    bench.log(runner, Began(bench.now, 0, "n1"))
    bench.assign()
    bench.start(job)
    assert (job.state, job.shown_id(job)) == (State.RUNNING, None)
    allocations.adopt(bench.table, runner.job, allocation, "77")
    bench.poll(runner, SchedulerState.RUNNING)
    assert job.shown_id(job) == "77"


@pytest.mark.parametrize("account", ["physics", None])
def test_a_job_that_ends_before_the_first_poll_waits_a_little_for_its_account(bench, account):
    runner, job = bench.runner(polled=False), bench.job()
    bench.assign()
    bench.exit(job)
    assert job.state is State.RUNNING
    if account:
        bench.poll(runner, SchedulerState.RUNNING)
    else:
        bench.now += 3
    bench.conclude()
    assert (job.state, job.record.account, job.latest.record.account) == (State.COMPLETED, account, account)
