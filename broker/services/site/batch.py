"""Sending one batch: store the submissions, run them on the login node, and apply their results."""

import time

from broker import metrics
from broker.database import jobs as job_rows
from broker.executors import launch_plan
from broker.jobs import manifests, retries, submissions
from broker.jobs.evidence import Accepted, Deferred, SubmitResult
from broker.jobs.model import BROKER, Allocation, JobRecord, Outcome
from broker.jobs.phases import Phase
from broker.messages.job import Changes, Job
from broker.messages.states import Refusal, State
from broker.services.site.context import Context
from broker.spool.directory import Submission

_Refused = tuple[JobRecord, Allocation, Outcome]


async def send(context: Context, jobs: list[JobRecord]) -> tuple[dict[int, SubmitResult], bool]:
    """Send one allocation of each job. Returns the results by job, and whether the spool refused a write.

    After an SshError the submissions stay open, and sending them again fetches their results.
    """
    table, timeout = context.table, context.settings.submit_timeout
    refused: list[_Refused] = []
    opened: list[tuple[Submission, bool]] = []
    # The shell comes first, so that a site that cannot be reached leaves its jobs free to go elsewhere.
    async with context.link.shell() as shell:
        requests = await context.database.read(job_rows.requests, [job.pk for job in jobs])
        jobs = [job for job in jobs if table.has(job, job.phase) and submissions.sendable(job)]
        if problem := shell.profile_problem:
            # Without its modules and its default account, a script could fail or charge the wrong project.
            for job in jobs:
                submissions.wait(table, job, problem)
            return {job.pk: Deferred(problem, down=True) for job in jobs}, False
        for job in jobs:
            allocation = submissions.next_allocation(table, job, context.settings.workdir_root)
            first_send = allocation.phase is Phase.READY
            try:
                opened.append((_open(context, job, allocation, job.current(requests[job.pk])), first_send))
            except Refusal as refusal:  # The login's variables forbid it, or the settings have changed.
                refused.append((job, allocation, Outcome(State.REJECTED, message=refusal.message)))
        await table.flush()
        submitted = await context.spool.submit(shell, [one for one, _ in opened]) if opened else None
    results = {}
    for one, first_send in opened:
        job, allocation = one.job, one.allocation
        result = submitted.results.get(allocation.uid) if submitted else None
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
    await _give_up(context, refused)
    return results, bool(submitted and submitted.unwritable)


def _open(context: Context, job: JobRecord, allocation: Allocation, request: Job) -> Submission:
    table, location = context.table, context.spool.place(job, allocation.uid)
    attempt, raised = retries.as_sent(table, job, allocation)
    request = Changes(resources=raised).applied(request) if raised else request
    plan = launch_plan.plan(context.executor, request, location, job.hold, allocation.indexes)
    plan.attempt = attempt
    submissions.begin(table, job, allocation, request, plan.layout, context.link.account.now())
    dropped = submissions.dropped_tasks(table, job, allocation)
    return Submission(
        job, allocation, allocation.submissions, plan, dropped, manifests.of(job, allocation, attempt, raised)
    )


def _count(context: Context, job: JobRecord, result: SubmitResult) -> None:
    metrics.SCHEDULER_CALLS.labels(context.site.name, "submit").inc()
    if isinstance(result, Accepted) and len(job.allocations) == 1:
        metrics.SUBMIT_SECONDS.labels(context.site.cluster).observe(time.time() - job.accepted_at)


async def _give_up(context: Context, refused: list[_Refused]) -> None:
    """An earlier submission may have made a job, and then only the run lock can keep that from starting."""
    locks = await context.spool.locks({one.uid: BROKER for _, one, _ in refused if one.may_exist})
    for job, allocation, outcome in refused:
        submissions.give_up(context.table, job, allocation, outcome, locks.get(allocation.uid))
