"""Following pooled attempts: what their records ask for, what runners and locks show, and how they end."""

from collections import deque
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from broker.jobs import cancels, endings, outcomes, retries
from broker.jobs.evidence import WrapperRecord
from broker.jobs.model import BROKER, UNKNOWN_RUNNER, Allocation, JobRecord, Outcome, Share, index_of
from broker.jobs.phases import OPEN_PHASES, Phase
from broker.jobs.polls import Ending
from broker.jobs.pools import intake
from broker.jobs.pools.state import Line, Pools, Runner, Work
from broker.jobs.runner_records import Began, Declined, Exited, Left, RunnerRecord, Started
from broker.jobs.table import JobTable
from broker.messages import units
from broker.messages.job import Resources
from broker.messages.records import Record, Usage
from broker.messages.states import Reason, State

# A scheduler may signal a job before its runner, so a death by signal is the job's own only after this long.
_SIGNAL_SETTLES = 2
# The last lines of a runner that has died are taken to have reached the file server after this long.
_LOG_SETTLES = 3
# A job's end waits at most this long for the first poll of its allocation, which tells the account to charge.
_POLL_WAIT = 3
# The reasons that hold for every job in an allocation, if they are why the allocation ended.
_SHARED_REASONS = (Reason.NODE_FAILURE, Reason.PREEMPTED, Reason.TIME_LIMIT, Reason.OUT_OF_MEMORY)


def review(pools: Pools, job: JobRecord) -> Iterator[None]:
    """Bring the pools in line with a job's record.

    The caller may pause between steps, each of which ends one task that has been cancelled.
    """
    table, lines, cancelled = pools.table, [], []
    here = table.has(job, Phase.LIVE)
    waits = job.state is State.QUEUED or State.QUEUED in (job.counts or ())
    kept = here and waits and pools.keeps(job)
    for allocation in job.pooled if here else ():
        assert allocation.share
        lines.append(line := Line(job, allocation, allocation.share, deque()))
        for run, attempt in table.live_attempts(job, allocation):
            cancelling = job.cancelling or run.cancelling
            if attempt.runner is None:
                if cancelling:
                    cancelled.append(run)
                elif not kept and run.state is State.QUEUED:
                    line.runs.append(run)
                continue
            work = pools.work.get((allocation.uid, index_of(run))) or pools.track(job, allocation, run)
            unwanted = not attempt.start and (cancelling or kept or work.runner.ending)
            if unwanted or attempt.runner == UNKNOWN_RUNNER:
                pools.recalls[work.id] = work
            elif cancelling and not attempt.exit:
                work.runner.cancels[work.id] = work
    # A job that has left may have come back as another object, whose lines these would then be.
    if table.jobs.get(job.pk, job) is job:
        pools.set_lines(job, lines)
    for run in cancelled:
        if run.outcome is None and table.has(job, *OPEN_PHASES):
            endings.end(table, job, run, cancels.CANCELLED)
            yield


def reject_waiting(pools: Pools, share: Share, why: str) -> None:
    """End the waiting work that asks for this share, which a change of the settings has made impossible."""
    outcome = Outcome(State.FAILED, reason=Reason.LAUNCH_FAILURE, message=why)
    for job in pools.waiting_jobs(share):
        pools.set_lines(job, ())
        for allocation in job.pooled:
            for run, attempt in pools.table.live_attempts(job, allocation):
                if allocation.share == share and attempt.runner is None:
                    endings.end(pools.table, job, run, outcome)
        pools.table.hand_off(job)


def apply_lock(pools: Pools, work: Work, number: int, holder: str) -> None:
    """Take in who has the attempt's lock. If that is the broker, it has not started, and now cannot."""
    table, job, run, attempt = pools.table, work.job, work.run, work.attempt
    if pools.work.get(work.id) is not work:
        return
    if holder == UNKNOWN_RUNNER:  # The runner's node crashed before the name in the lock was written.
        holder = work.runner.uid
    if holder == UNKNOWN_RUNNER or (holder == BROKER and attempt.start):
        # The lock of an attempt that has started is never free, unless its folder has been cleared.
        _lose(pools, work)
        return
    if holder == BROKER:
        pools.forget(work)
        attempt.runner, attempt.turn = None, number + 1
        table.touch(job, run)
        table.hand_off(job)
        return
    pools.recalls.pop(work.id, None)
    attempt.turn = number
    if holder != attempt.runner:
        pools.forget(work)
        attempt.runner = holder
        work = pools.track(job, work.allocation, run)
        # The attempt's lines were passed over if they were read while it was not known to be there.
        work.runner.state.offset, work.runner.drained, work.runner.rewound = 0, False, True
        _store(table, work.runner)
    table.touch(job, run)
    _start(pools, work, table.clock())


def apply_log(pools: Pools, runner: Runner, records: Iterable[RunnerRecord], start: int, end: int) -> None:
    """Apply the stretch of a runner's log between these two offsets. Any record may come again."""
    state, now = runner.state, pools.table.clock()
    for record in records:
        if isinstance(record, Began):
            state.ready_at, runner.node = record.time, record.node
        elif isinstance(record, Left):
            state.stopping = True
        elif (work := runner.work.get(record.key[:2])) is None:
            continue
        elif isinstance(record, Started):
            _start(pools, work, record.time)
        elif isinstance(record, Exited) and not work.attempt.exit:
            _start(pools, work, record.exit.time)
            work.attempt.exit, work.attempt.usage, work.since = record.exit, record.usage, now
            work.attempt.stopped_for = (
                "time_limit" if record.timed_out else "cancel" if record.cancelled else None
            )
            pools.exited[work.id], runner.first_exit_at = work, runner.first_exit_at or now
            pools.table.touch(work.job, work.run)
        elif isinstance(record, Declined) and record.key == work.key and not work.attempt.start:
            _declined(pools, work, record.cause)
    if start == state.offset != end:  # The offset changes during a read if the runner's record is found.
        state.offset = end
        _store(pools.table, runner)


def _declined(pools: Pools, work: Work, cause: str) -> None:
    if cause == "closed":  # Only a database that has gone back in time can have fed such a job.
        _lose(pools, work)
        return
    pools.recalls[work.id] = work
    if cause in ("time", "size"):
        work.runner.declined.add(work.share)


def _lose(pools: Pools, work: Work) -> None:
    pools.forget(work)
    if work.run.outcome is None:
        lost = Outcome(State.LOST, message="the spool does not show how it ended")
        endings.end(pools.table, work.job, work.run, lost)


def _store(table: JobTable, runner: Runner) -> None:
    if runner.job:
        table.touch(runner.job)


def _start(pools: Pools, work: Work, time: float) -> None:
    runner, attempt, host = work.runner, work.attempt, work.runner.job
    attempt.native_id = attempt.native_id or (host.native_id if host else None)
    if attempt.record is None or not attempt.start:
        record = (host and host.record) or Record()
        attempt.record = intake.record_of(work.share, replace(record, nodes=record.nodes or runner.node))
        work.allocation.record = attempt.record
    if runner.backlog.pop(work.id, None):
        runner.unsent.pop(work.id, None)
        pools.recalls.pop(work.id, None)
        runner.starts.append((pools.table.clock(), work.share.cpus))
    start = WrapperRecord(work.allocation.uid, "", index_of(work.run), 1, time)
    outcomes.apply_record(pools.table, work.job, work.run, start)
    if work.cancelling and not attempt.exit:
        runner.cancels[work.id] = work
    if work.job.moving:
        pools.table.hand_off(work.job)  # The move is now called off.


def complete_records(pools: Pools, runner: Runner) -> None:
    """Give the native id, queue and account to jobs that started before a poll had shown their allocation."""
    if runner.completed or not (runner.job and (host := runner.job.record) and runner.polled):
        return
    runner.completed = True
    for work in runner.work.values():
        if work.attempt.start and (record := work.attempt.record):
            record = replace(record, queue=host.queue, account=host.account, qos=host.qos)
            work.attempt.record = work.allocation.record = record
            work.attempt.native_id = work.attempt.native_id or runner.job.native_id
            pools.table.touch(work.job, work.run)


def follow_suspension(pools: Pools, runner: Runner) -> None:
    """A scheduler suspends an allocation with all that runs in it."""
    if runner.job is None:
        return
    suspended = runner.job.state is State.SUSPENDED
    old, new = (State.RUNNING, State.SUSPENDED) if suspended else (State.SUSPENDED, State.RUNNING)
    # If the allocation ends while it is suspended, its jobs end from there.
    if suspended or (runner.suspended and runner.job.state is State.RUNNING):
        runner.suspended = suspended
        for work in runner.work.values():
            if work.run.state is old and not work.attempt.exit:
                pools.table.move(work.job, work.run, new)


def wind_down(pools: Pools, runner: Runner) -> None:
    """Take back the backlog of a runner that starts nothing more, and remove one that has been requeued."""
    if not runner.ending:
        return
    pools.recalls.update(runner.backlog)
    job = runner.job
    if job and runner.requeued and not job.cancelling and pools.table.has(job, Phase.LIVE):
        cancels.request(pools.table, job, None, None)
    if job and job.outcome and runner.over_since is None:
        runner.over_since = pools.table.clock()


def note_read(runner: Runner, asked: float, grace: float) -> None:
    """The runner's log has been read to its end, by a call that began at `asked`."""
    if runner.over_since is not None and runner.job:
        # A runner that ended well has recorded every exit, so one that is missing can only be late.
        wait = grace if runner.job.state in (State.COMPLETED, State.LOST) else min(grace, _LOG_SETTLES)
        complete = all(work.attempt.exit for work in runner.work.values())
        runner.drained = complete or asked >= runner.over_since + wait


def find_endings(pools: Pools) -> list[Ending]:
    """The attempts whose outcome is now known."""
    now = pools.table.clock()
    found = {id: (work, outcome) for id, work in pools.exited.items() if (outcome := _own_outcome(work, now))}
    for runner in pools.runners.values():
        if not runner.completed and runner.first_exit_at and now < runner.first_exit_at + _POLL_WAIT:
            found = {id: ending for id, ending in found.items() if ending[0].runner is not runner}
            continue
        for id, work in runner.work.items() if runner.drained else ():
            if work.attempt.start and id not in found:
                found[id] = work, _outcome_from_allocation(work)
    return [Ending(one.job, one.allocation, one.run, one.attempt, end, None) for one, end in found.values()]


def _own_outcome(work: Work, now: float) -> Outcome | None:
    """Returns None if the end of the allocation may be what ended the script."""
    attempt, exit = work.attempt, work.attempt.exit
    assert exit
    if attempt.stopped_for == "time_limit":
        message = f"the job reached its time limit of {units.format_duration(work.share.walltime)}"
        return outcomes.imposed(attempt, State.FAILED, Reason.TIME_LIMIT, message)
    if attempt.stopped_for == "cancel":
        return outcomes.imposed(attempt, State.CANCELLED, None, "cancelled on request")
    if exit.told_to_stop:
        return None
    if exit.killed and not work.runner.drained and (now < work.since + _SIGNAL_SETTLES or work.runner.ending):
        return None
    if exit.killed and work.runner.drained and _died(work.runner):
        return None
    return outcomes.own_end(exit)


def _died(runner: Runner) -> bool:
    return runner.requeued or not (runner.job and runner.job.state is State.COMPLETED)


def _outcome_from_allocation(work: Work) -> Outcome:
    """The allocation has ended, and with it a script that did not end by itself."""
    host, attempt = work.runner.job, work.attempt
    assert host and host.outcome
    end, name = host.outcome, f"the pool's allocation {host.native_id}"
    words = f": {end.message}" if end.message else ""
    if end.state is State.LOST:
        return Outcome(State.LOST, message=f"{name} was lost{words}")
    if work.cancelling:
        return outcomes.imposed(attempt, State.CANCELLED, None, "cancelled on request")
    # The broker cancels an allocation that has running jobs only if it was requeued. So `cancelling` shows a
    # requeue even where a restore has lost the record of it.
    if work.runner.requeued or host.cancelling:
        return outcomes.imposed(attempt, State.FAILED, Reason.PREEMPTED, f"the scheduler requeued {name}")
    if end.state is State.CANCELLED:
        return outcomes.imposed(attempt, State.CANCELLED, None, f"{name} was cancelled{words}")
    if end.reason in _SHARED_REASONS:
        return outcomes.imposed(attempt, State.FAILED, end.reason, f"{name} ended{words}")
    if attempt.exit or end.signal:
        return outcomes.imposed(attempt, State.FAILED, Reason.SIGNAL, f"{name} was stopped{words}")
    return Outcome(State.LOST, message=f"{name} ended, but the job left no record of how it did{words}")


def conclusion_steps(pools: Pools, found: Iterable[Ending], raiser: retries.Raiser | None) -> Iterator[None]:
    for ending in found:
        _conclude(pools, ending, raiser)
        yield


def _conclude(pools: Pools, ending: Ending, raiser: retries.Raiser | None) -> None:
    work = pools.work[ending.allocation.uid, index_of(ending.run)]
    attempt, share, runner = work.attempt, work.share, work.runner
    attempt.native_id = attempt.native_id or (runner.job.native_id if runner.job else None)
    if attempt.usage is None:
        host = runner.job and runner.job.record
        ended = host.ended_at.timestamp() if host and host.ended_at else runner.job.time if runner.job else 0
        attempt.usage = Usage(elapsed_seconds=max(0, ended - (attempt.started_at or ended)))
    attempt.usage = replace(
        attempt.usage,
        allocated_cpus=share.cpus,
        allocated_gpus=share.gpus or None,
        allocated_memory_bytes=share.memory or None,
    )
    elapsed = attempt.usage.elapsed_seconds or 0
    runner.state.cpu_seconds += elapsed * share.cpus
    runner.state.gpu_seconds += elapsed * share.gpus
    runner.worked |= attempt.exit is not None and not attempt.exit.told_to_stop
    _store(pools.table, runner)
    pools.forget(work)
    if ending.run.outcome is None:
        retries.end_or_retry(pools.table, ending.job, ending.run, ending.outcome, raiser)


def update(allocation: Allocation, resources: Resources, share: Share) -> None:
    """An update has changed what the allocation's attempts take. Those that have started keep their share."""
    allocation.resources, allocation.share, allocation.record = resources, share, intake.record_of(share)
