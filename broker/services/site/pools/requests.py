"""Carrying out holds, releases, signals and updates of jobs that a pool has."""

from msgspec.structs import replace

from broker.database.controls import Recorded
from broker.executors import launch_plan
from broker.jobs import control
from broker.jobs.model import JobRecord
from broker.jobs.pools import progress
from broker.jobs.pools.state import Pools
from broker.jobs.runner_records import Key
from broker.jobs.transitions import STARTED_STATES
from broker.messages.job import Changes
from broker.messages.requests import Hold, Release, Signal, Update
from broker.messages.states import Code, Refusal
from broker.services.site.context import Context

# By runner, each signal with its request's id and the work that is to get it.
Signals = dict[str, list[tuple[int, Key, str]]]


def keeps(context: Context, job: JobRecord) -> bool:
    """Whether an operator or a request keeps the job from starting.

    A hold or an update applies only once all that has not started of its job has been taken back.
    """
    waiting = context.arrivals.for_pool.get(job.pk)
    return (waiting is not None and isinstance(waiting[1].request, Hold | Update)) or context.gate.keeps(job)


def carry_out(
    context: Context, pools: Pools, asked: list[tuple[JobRecord, Recorded]]
) -> tuple[Signals, list[JobRecord]]:
    """Finish the requests that need nothing more. Returns the signals to feed, and their jobs.

    Each job must have been reviewed since its request came.
    """
    signals: Signals = {}
    signalled = []
    recalled = {work.job.pk for work in pools.recalls.values()} if asked else set()
    for job, one in asked:
        if not job.pooled:
            context.arrivals.leave_pool(job)
            continue
        if job.pk in recalled:
            continue
        try:
            control.check_unfinished(job, one.request)
            if isinstance(one.request, Signal):
                _add_signals(pools, job, one.id, one.request.signal, signals)
                control.passing_on(context.table, job, one.id)
                one.repeat = True  # If the answer is lost, the job's end may be this signal's doing.
                signalled.append(job)
                continue
            _change(context, job, one)
        except Refusal as refusal:
            context.arrivals.finish(job, refusal)
        else:
            context.arrivals.finish(job)
        context.table.hand_off(job)
    return signals, signalled


def _add_signals(pools: Pools, job: JobRecord, request: int, name: str, signals: Signals) -> None:
    running = [one for one in pools.work.values() if one.job is job and one.attempt.start]
    running = [one for one in running if not one.attempt.exit and one.runner.over_since is None]
    if not running:
        what = "no task of the array is running" if job.counts else "the job is not running"
        raise Refusal(Code.CONFLICT, what)
    for work in running:
        signals.setdefault(work.runner.uid, []).append((request, work.key, name))


def _change(context: Context, job: JobRecord, one: Recorded) -> None:
    request, started = one.request, job.state in STARTED_STATES and not job.counts
    if isinstance(request, Release):
        control.held(context.table, job, [], False)
    elif started:
        what = "held" if isinstance(request, Hold) else "updated in a pool"
        raise Refusal(Code.CONFLICT, f"the job is {job.state}; only a job that has not started can be {what}")
    elif isinstance(request, Hold):
        control.held(context.table, job, [], True)
    elif isinstance(request, Update):
        assert one.spec
        planned = []
        for allocation in job.pooled:
            assert allocation.share and allocation.resources
            as_sent = Changes(resources=allocation.resources).applied(job.current(one.spec))
            changed = replace(request.changes.applied(as_sent), pool=allocation.share.pool)
            planned.append((allocation, changed, launch_plan.trial(context.executor, changed).pool_share))
        for allocation, changed, share in planned:
            assert share
            progress.update(allocation, changed.resources, share)
        control.updated(context.table, job, request, one.traceparent)
