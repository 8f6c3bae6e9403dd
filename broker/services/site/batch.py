"""Sending one batch: store the submissions, run them on the login node, and apply their results."""

import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from broker import metrics
from broker.database import jobs as job_rows
from broker.executors import launch_plan
from broker.jobs import allocations, faults, manifests, pieces, retries, submissions
from broker.jobs.evidence import Accepted, Deferred, SubmitResult
from broker.jobs.model import WITHDRAWN, Allocation, JobRecord, Outcome
from broker.jobs.phases import OPEN_PHASES, Phase
from broker.messages.job import Changes, Job
from broker.messages.states import Refusal, State
from broker.services.site.context import Context
from broker.services.site.limits import Limits
from broker.spool.directory import Submission

Refused = tuple[JobRecord, Allocation, Outcome]


class Sent(NamedTuple):
    results: dict[int, SubmitResult]  # By the job's primary key.
    at_limit: set[int]  # The jobs that were refused for a limit which is now known, and need no back-off.
    unwritable: bool  # The spool refused a write.


async def send(context: Context, limits: Limits, jobs: list[JobRecord]) -> Sent:
    """Send one allocation of each job that the site has room for.

    After an SshError the submissions stay open, and sending them again fetches their results.
    """
    table, timeout = context.table, context.settings.submit_timeout
    refused: list[Refused] = []
    opened: list[tuple[Submission, bool]] = []
    # The shell comes first, so that a site that cannot be reached leaves its jobs free to go elsewhere.
    async with context.shells.shell() as shell:
        requests = await context.gate.read_with(partial(job_rows.requests, pks=[job.pk for job in jobs]))
        for job in jobs:
            if limits.admission.limits(job) and limits.sendable(job):
                await _widen(context, limits, job, job.current(requests[job.pk]))
        jobs = [job for job in jobs if limits.sendable(job)]
        if problem := shell.profile_problem:
            # Without its modules and its default account, a script could fail or charge the wrong project.
            for job in jobs:
                submissions.wait(table, job, problem)
            return Sent({job.pk: Deferred(problem, down=True) for job in jobs}, set(), False)
        limits.recount()
        for job in jobs:
            known = len(job.allocations)
            allocation = submissions.next_allocation(table, job, context.settings.workdir_root)
            first_send = allocation.phase is Phase.READY
            try:
                if submission := _open(context, limits, job, allocation, job.current(requests[job.pk])):
                    opened.append((submission, first_send))
                elif len(job.allocations) > known:
                    pieces.put_back(table, job, allocation)
            except Refusal as refusal:  # The login's variables forbid it, or the settings have changed.
                refused.append((job, allocation, Outcome(State.REJECTED, message=refusal.message)))
            except Exception as error:
                refused.append((job, allocation, faults.rejection(table, job, "submitting", error)))
        await table.flush()
        submitted = await context.spool.submit(shell, [one for one, _ in opened]) if opened else None
    results: dict[int, SubmitResult] = {}
    capped: list[tuple[Allocation, str]] = []
    at_limit: list[Submission] = []
    for one, first_send in opened:
        job, allocation = one.job, one.allocation
        result = submitted.results.get(allocation.uid) if submitted else None
        if fault := submitted and submitted.faults.get(allocation.uid):
            rejection = faults.rejection(table, job, "submitting", fault)
            if not result:  # Otherwise it was sent, and polls look for it.
                refused.append((job, allocation, rejection))
        if instead := limits.too_large(one.plan, result):
            result = instead
            at_limit.append(one)
        elif isinstance(result, Deferred) and context.executor.refused_at_cap(result.message):
            capped.append((allocation, result.message))
            at_limit.append(one)
        if result:
            results[job.pk] = result
            _count(context, job, result)
        if not submissions.is_open(allocation, one.number):
            if isinstance(result, Accepted) and result.native_id != allocation.native_id:
                context.poll_now()  # It was cancelled or found meanwhile, and the poll removes this copy.
        elif outcome := submissions.apply_result(
            table, job, allocation, result, timeout, first_send=first_send
        ):
            refused.append((job, allocation, outcome))
    limits.learn([one.allocation for one, _ in opened if one.allocation.phase is Phase.LIVE], capped)
    await give_up(context, refused)
    await _withdraw(context, [one for one in at_limit if one.plan.spec.array and one.allocation.may_exist])
    return Sent(results, {one.job.pk for one in at_limit}, bool(submitted and submitted.unwritable))


async def _widen(context: Context, limits: Limits, job: JobRecord, request: Job) -> None:
    """Ask admission for a slot for each task of an array that has yet to be sent."""
    if job.counts:
        await limits.admission.widen(job, pieces.unfinished(job) - pieces.in_scheduler(context.table, job))
        return
    indexes = None
    with suppress(Exception):  # Opening the submission meets the same refusal or error, and reports it.
        indexes = None if job.may_exist else launch_plan.validate(context.executor, request)
    if indexes:
        await limits.admission.widen(job, len(indexes))


def _open(
    context: Context, limits: Limits, job: JobRecord, allocation: Allocation, request: Job
) -> Submission | None:
    """Plan the allocation and open its next submission. Returns None if the job has to wait for room."""
    table, location = context.table, context.spool.location(job, allocation.uid)
    attempt, raised = retries.as_sent(table, job, allocation)
    request = Changes(resources=raised).applied(request) if raised else request

    def planned() -> launch_plan.LaunchPlan:
        share, renumbered = allocation.max_running, allocation.renumbered
        return launch_plan.plan(
            context.executor,
            request,
            location,
            job.hold,
            allocation.indexes,
            share=share,
            renumbered=renumbered,
        )

    plan = planned()
    if allocation.phase is Phase.READY:
        if not limits.fit(job, allocation, plan):
            return None
        plan = planned() if plan.spec.array else plan
    plan.attempt = attempt
    submissions.begin(table, job, allocation, request, plan.layout, context.shells.login_info.now())
    dropped = submissions.dropped_tasks(table, job, allocation)
    return Submission(
        job,
        allocation,
        allocation.submissions,
        plan,
        dropped,
        manifests.of(job, allocation, attempt, raised, dropped),
    )


def _count(context: Context, job: JobRecord, result: SubmitResult) -> None:
    metrics.SCHEDULER_CALLS.labels(context.site.name, "submit").inc()
    if isinstance(result, Accepted) and len(job.allocations) == 1:
        metrics.SUBMIT_SECONDS.labels(context.site.cluster).observe(time.time() - job.accepted_at)


async def _withdraw(context: Context, too_large: list[Submission]) -> None:
    """Take the run locks of pieces that are too large, so that their tasks can be sent in smaller ones."""
    locks = await context.spool.locks({one.allocation.uid: WITHDRAWN for one in too_large})
    for one in too_large:
        if (lock := locks.get(one.allocation.uid)) and context.table.has(one.job, *OPEN_PHASES):
            allocations.apply_lock(context.table, one.job, one.allocation, lock)
            pieces.withdraw(context.table, one.job, one.allocation)


async def give_up(context: Context, refused: list[Refused]) -> None:
    """End the allocations that were refused.

    An earlier submission may have made a job, and then only taking the run lock can keep that job from
    starting.
    """
    locks = await context.spool.locks({one.uid: WITHDRAWN for _, one, _ in refused if one.may_exist})
    for job, allocation, outcome in refused:
        submissions.give_up(context.table, job, allocation, outcome, locks.get(allocation.uid))
