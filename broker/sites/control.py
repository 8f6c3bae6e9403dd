"""Carrying out holds, releases, signals and updates of jobs that the scheduler has."""

import asyncio
import time
from shlex import join
from typing import Literal

from broker import metrics
from broker.executors.interface import SchedulerError, Target
from broker.executors.login import LinkError
from broker.executors.spool import suffix
from broker.messages.requests import Signal, Update
from broker.messages.states import Code, Refusal, State
from broker.rules import control
from broker.rules.pacing import Backoff
from broker.rules.tracked import Tracked
from broker.sites.context import Context
from broker.store.controls import Recorded


async def run(context: Context) -> None:
    mailbox = context.mailbox
    backoff = Backoff(0.5, min(15, context.settings.poll_interval))
    while True:
        if not mailbox.for_cluster:
            await mailbox.request_bell.wait(None)
            continue
        try:
            with context.in_hand():
                await _round(context, list(mailbox.for_cluster.values()))
            backoff.reset()
        except (LinkError, SchedulerError) as error:
            context.setback("pass on a request", error)
            await asyncio.sleep(backoff.next())
            mailbox.retry()
        context.poll_times.look_soon(time.monotonic())
        context.watch_bell.ring()


async def _round(context: Context, requests: list[tuple[Tracked, Recorded]]) -> None:
    async with context.link.shell():
        pass  # nothing is in doubt at a site that cannot be reached
    for job, one in requests:
        if job.outcome is None:
            job.passed_on = one.id
            context.ledger.touch(job)
    # What was done before these must not be done again after them, should this worker die.
    await context.ledger.flush()
    await _hold(context, "hold", [job for job, one in requests if one.request.type == "hold"])
    await _hold(context, "release", [job for job, one in requests if one.request.type == "release"])
    for job, one in requests:
        if not isinstance(one.request, Signal | Update):
            continue
        try:
            control.check_unfinished(job, one.request)
            if isinstance(one.request, Signal):
                await _signal(context, job, one.id, one.request.signal)
            else:
                assert one.spec and job.native_id
                request = job.current(one.spec)
                if context.executor.job_shell.after_update:
                    await context.spool.call([f"post {job.uid} updated yes"])
                await context.executor.update(context.act, job.native_id, request, one.request.changes)
                control.updated(context.ledger, job, one.request, one.traceparent)
        except Refusal as refusal:
            context.mailbox.finish(job, refusal)
        else:
            context.mailbox.finish(job)


async def _hold(context: Context, action: Literal["hold", "release"], jobs: list[Tracked]) -> None:
    if not jobs:
        return
    targets = {Target(job.native_id or ""): job for job in jobs}
    refused = await context.executor.control(context.act, action, list(targets))
    # An earlier try whose answer was lost may have let the job run, and end.
    doubted = [targets[target].uid for target in refused if action == "release" and target in targets]
    marks = await context.spool.marks(dict.fromkeys(doubted))
    for target, job in targets.items():
        if (mark := marks.get(job.uid)) and (mark.started or mark.started_tasks):
            context.mailbox.finish(job)
        elif target in refused:
            context.mailbox.finish(job, Refusal(Code.CONFLICT, refused[target]))
        else:
            control.held(context.ledger, job, action == "hold")
            context.mailbox.finish(job)


async def _signal(context: Context, job: Tracked, request: int, signal: str) -> None:
    if context.executor.job_shell.signals_by_file:
        line = " && ".join(
            join(["post", job.uid, f"signals{suffix(getattr(run, 'index', None))}.{run.start}", signal])
            for run in context.ledger.runs(job)
            if run.state in (State.RUNNING, State.SUSPENDED)
        )
        if not line:
            raise Refusal(Code.CONFLICT, "no task of the array is running")
    else:
        line = join(context.executor.signal_command(Target(job.native_id or ""), signal))
        metrics.SCHEDULER_CALLS.labels(context.site.name, "control").inc()
    output = await context.spool.signal(job.uid, str(request), line)
    if output.status:
        raise Refusal(Code.CONFLICT, output.words)
