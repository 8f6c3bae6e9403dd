"""`cancel`, `hold`, `release`, `signal` and `update`."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated

from cyclopts import Parameter

from broker.cli import describe, flags, options, output, values, waiting
from broker.cli.options import Mistake
from broker.messages.events import JobUpdated, Refused
from broker.messages.replies import JobStatus
from broker.messages.states import Code, Refusal

_NO_RESOURCES = flags.ResourceFlags()


async def cancel(
    *job_ids: values.JobId,
    index: Annotated[tuple[str, ...], Parameter(metavar="RANGES", show_default=False)] = (),
    label: values.Labels = (),
    wait: Annotated[bool, Parameter(alias="-w")] = False,
    json: options.Json = False,
) -> int:
    """Cancel jobs, or some tasks of an array.

    Parameters
    ----------
    job_ids
        The jobs.
    index
        Only these tasks, such as 3,7-9.
    label
        Instead of ids: every unfinished job with all these labels.
    wait
        Wait until the jobs have ended.
    """
    labels, indexes = values.pairs("--label", label), values.indexes(index) if index else None
    if bool(job_ids) == bool(labels):
        raise Mistake("give either job ids or --label")
    if indexes and (labels or wait):
        raise Mistake("--index goes with neither --label nor --wait")
    quiet = wait and json
    async with options.connect() as client:
        if labels:
            reply = await client.cancel_labelled(labels)
            if not json:
                output.say(f"cancel recorded for {reply.matched or 0:,} job{'s' * (reply.matched != 1)}")
            elif not wait:
                output.print_json(reply)
            chosen = await client.list(labels=labels, states=values.UNFINISHED) if wait else []
            going, status = [job.job_id for job in [*reply.jobs, *chosen] if job.cancel_requested], 0
        else:
            going = await _each(
                "cancel", job_ids, lambda job: client.cancel(job, indexes=indexes), json, quiet
            )
            status = int(len(going) < len(set(job_ids)))
        if wait and going:
            await waiting.until_ended(client, going, json=json)
    return status


async def hold(*job_ids: values.JobId, json: options.Json = False) -> int:
    """Keep jobs from starting.

    Parameters
    ----------
    job_ids
        The jobs.
    """
    async with options.connect() as client:
        return int(len(await _each("hold", job_ids, client.hold, json)) < len(set(job_ids)))


async def release(*job_ids: values.JobId, json: options.Json = False) -> int:
    """Let held jobs start.

    Parameters
    ----------
    job_ids
        The jobs.
    """
    async with options.connect() as client:
        return int(len(await _each("release", job_ids, client.release, json)) < len(set(job_ids)))


async def signal(job_id: values.JobId, signal: str, /, *, json: options.Json = False) -> int:
    """Send a signal to a running script.

    Parameters
    ----------
    job_id
        The job.
    signal
        Its name or number, such as USR1.
    """
    async with options.connect() as client:
        return int(not await _each("signal", [job_id], lambda job: client.signal(job, signal), json))


async def update(
    job_id: values.JobId,
    /,
    *,
    queue: flags.Queue = None,
    qos: Annotated[str | None, Parameter(metavar="NAME")] = None,
    wait: Annotated[bool, Parameter(negative="--no-wait")] = True,
    json: options.Json = False,
    resources: flags.ResourceFlags = _NO_RESOURCES,
) -> int:
    """Change a job's queue, QOS or resources.

    Parameters
    ----------
    job_id
        The job.
    queue
        The new queue or partition.
    qos
        The new quality of service.
    wait
        Wait to hear whether the scheduler took the change.
    """
    changes = flags.given(queue=queue, qos=qos) | resources.fields()
    if not changes:
        raise Mistake("say what to change, such as --walltime 2h")
    async with options.connect() as client:
        if not wait:
            return int(not await _each("update", [job_id], lambda job: client.update(job, changes), json))
        request_id, patience = secrets.token_hex(12), options.chosen.get().reply_timeout
        async with client.events(job_id, tasks=False) as events:
            await client.update(job_id, changes, request_id=request_id)
            try:
                async with asyncio.timeout(patience):
                    event = await anext(e async for e in events if getattr(e, "request_id", "") == request_id)
            except TimeoutError:
                raise Refusal(
                    Code.UNAVAILABLE,
                    f"the update is recorded, but the scheduler has not answered in {patience:g} s; "
                    f"`hpc-broker events {job_id}` will show how it went",
                ) from None
    if json:
        output.print_json(event)
    elif isinstance(event, Refused):
        output.error(f"{job_id}: {event.message}")
    else:
        output.say(job_id, "updated:", describe.event(event)[-1])
    return int(not isinstance(event, JobUpdated))


async def _each(
    kind: str,
    job_ids: Sequence[str],
    request: Callable[[str], Awaitable[JobStatus]],
    json: bool,
    quiet: bool = False,
) -> list[str]:
    """Make the request for every job, whatever becomes of the others. Returns those that were recorded."""
    if not job_ids:
        raise Mistake(f"give the ids of the jobs to {kind}")
    unique, recorded = list(dict.fromkeys(job_ids)), []
    answers = await asyncio.gather(*map(request, unique), return_exceptions=True)
    for job_id, answer in zip(unique, answers, strict=True):
        if isinstance(answer, Refusal):
            output.refusal(job_id, answer)
            continue
        if isinstance(answer, BaseException):
            raise answer
        recorded.append(job_id)
        if json and not quiet:
            output.print_json(answer)
        elif answer.state.final and not json:
            output.say(job_id, "is", describe.state(answer.state))
        elif not json:
            output.say(job_id, f"{kind} recorded")
    return recorded
