"""`cancel`, `hold`, `release`, `signal` and `update`."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from msgspec.structs import asdict, replace

from broker.cli.arguments import filters, flags, options, values
from broker.cli.arguments.descriptions import described
from broker.cli.arguments.options import UsageError
from broker.cli.render import describe, output
from broker.cli.user import bulk, waiting
from broker.config import ALL_TENANTS
from broker.messages.events import JobState, JobStateFields, JobUpdated, Refused
from broker.messages.job import Changes
from broker.messages.replies import JobStatus
from broker.messages.requests import Action, Filter
from broker.messages.states import Code, Refusal, State

if TYPE_CHECKING:
    from broker.client import Client, EventStream

Answer = JobStatus | JobState | JobUpdated | Refusal
Wait = Annotated[bool, Parameter(negative="--no-wait", help="Wait to hear whether the scheduler took it.")]

_NO_RESOURCES = flags.ResourceFlags()
_STARTED = (State.RUNNING, State.SUSPENDED)
# For each request, whether a job has yet to show its effect. If so, an event or a refusal is still to come.
_PENDING: dict[str, Callable[[JobStateFields], bool]] = {
    "hold": lambda job: job.state is State.QUEUED or (job.state in _STARTED and not job.tasks),
    "release": lambda job: job.state is State.HELD,
    "signal": lambda job: job.state not in _STARTED,
    "update": lambda _: True,
}


async def cancel(
    *job_ids: values.JobId,
    index: Annotated[tuple[str, ...], Parameter(metavar="RANGES", show_default=False)] = (),
    cluster: filters.Cluster = None,
    chosen: filters.FilterFlags = filters.NONE,
    everything: filters.All = False,
    yes: filters.Yes = False,
    wait: Annotated[bool, Parameter(alias="-w")] = False,
    json: options.Json = False,
) -> int:
    """Cancel jobs by id or by filter, or some tasks of an array.

    Parameters
    ----------
    job_ids
        The jobs.
    index
        Only these tasks, such as 3,7-9.
    wait
        Wait until the jobs have ended.
    """
    queries, indexes = chosen.filters(cluster), values.indexes(index) if index else None
    filtered = bulk.wanted(job_ids, queries, everything)
    if indexes and (filtered or wait):
        raise UsageError("--index goes with neither filters nor --wait")
    async with options.connect() as client:
        if not filtered:
            answers = await _gather_replies(
                {job: client.cancel(job, indexes=indexes) for job in dict.fromkeys(job_ids)}
            )
            to_await = [
                job_id for job_id, answer in answers.items() if wait and isinstance(answer, JobStatus)
            ]
            for job_id in to_await:
                del answers[job_id]
            status = _report("cancel", answers, json)
        elif not bulk.by_labels(client, queries) or (bulk.can_ask() and not yes):
            # Unlike a cancel by labels, this leaves out jobs that arrive while the question is open.
            if wait and client.tenant == ALL_TENANTS:
                raise UsageError("--wait needs one tenant")
            queries, total = await bulk.confirmed(client, "cancel", queries, yes)
            to_await = await _unfinished(client, queries) if wait else []
            status = await bulk.act(client, "cancel", queries, total, json)
        else:
            to_await, status = await _unfinished(client, queries) if wait else [], 0
            reply = await client.cancel_labelled(queries[0].labels)
            if not json:
                output.say(f"cancel recorded for {reply.matched or 0:,} job{'s' * (reply.matched != 1)}")
            elif not wait:
                output.print_json(reply)
        if to_await:
            await waiting.until_ended(client, to_await, json=json)
    return status


async def _unfinished(client: "Client", queries: Sequence[Filter]) -> list[str]:
    """The jobs are listed before a cancel, because its reply does not name them all."""
    found = []
    for query in queries:
        if states := [state for state in query.states or State if not state.final]:
            found += await client.list(**asdict(replace(query, states=states)))
    return [job.job_id for job in found]


async def hold(
    *job_ids: values.JobId,
    cluster: filters.Cluster = None,
    chosen: filters.FilterFlags = filters.NONE,
    everything: filters.All = False,
    yes: filters.Yes = False,
    wait: Wait = True,
    json: options.Json = False,
) -> int:
    """Keep jobs from starting, by id or by filter.

    Parameters
    ----------
    job_ids
        The jobs.
    """
    if bulk.wanted(job_ids, queries := chosen.filters(cluster), everything):
        return await _by_filter("hold", queries, yes, json)
    return await _control("hold", job_ids, {}, wait, json)


async def release(
    *job_ids: values.JobId,
    cluster: filters.Cluster = None,
    chosen: filters.FilterFlags = filters.NONE,
    everything: filters.All = False,
    yes: filters.Yes = False,
    wait: Wait = True,
    json: options.Json = False,
) -> int:
    """Let held jobs start, by id or by filter.

    Parameters
    ----------
    job_ids
        The jobs.
    """
    if bulk.wanted(job_ids, queries := chosen.filters(cluster), everything):
        return await _by_filter("release", queries, yes, json)
    return await _control("release", job_ids, {}, wait, json)


async def _by_filter(action: Action, queries: Sequence[Filter], yes: bool, json: bool) -> int:
    async with options.connect() as client:
        return await bulk.act(client, action, *await bulk.confirmed(client, action, queries, yes), json)


async def signal(job_id: values.JobId, signal: str, /, *, json: options.Json = False) -> int:
    """Send a signal to a running script.

    Parameters
    ----------
    job_id
        The job.
    signal
        Its name or number, such as USR1.
    """
    return await _control("signal", [job_id], {"signal": signal}, True, json)


async def update(
    *job_ids: values.JobId,
    cluster: Annotated[values.Cluster, described(Changes, "cluster")] = None,
    queue: Annotated[flags.Queue, described(Changes, "queue")] = None,
    qos: Annotated[str | None, Parameter(metavar="NAME"), described(Changes, "qos")] = None,
    wait: Wait = True,
    json: options.Json = False,
    resources: flags.ResourceFlags = _NO_RESOURCES,
) -> int:
    """Change the cluster, queue, QOS or resources of jobs.

    Parameters
    ----------
    job_ids
        The jobs.
    """
    changes = flags.given(cluster=cluster, queue=queue, qos=qos) | resources.fields()
    if not changes:
        raise UsageError("say what to change, such as --walltime 2h")
    return await _control("update", job_ids, {"changes": changes}, wait, json)


async def _control(kind: str, job_ids: Sequence[str], fields: flags.Fields, wait: bool, json: bool) -> int:
    if not job_ids:
        raise UsageError(f"give the ids of the jobs to {kind}")
    request_ids = {job_id: secrets.token_hex(12) for job_id in job_ids}
    async with options.connect() as client, client.events(job_ids, tasks=False) as events:
        send = getattr(client, kind)
        answers = await _gather_replies(
            {job: send(job, request_id=ours, **fields) for job, ours in request_ids.items()}
        )
        if wait:
            answers |= await _outcomes(kind, answers, request_ids, events)
    return _report(kind, answers, json)


async def _gather_replies(requests: Mapping[str, Awaitable[JobStatus]]) -> dict[str, Answer]:
    """Return each job's reply or refusal. One refusal does not affect the other requests."""
    answers: dict[str, Answer] = {}
    replies = await asyncio.gather(*requests.values(), return_exceptions=True)
    for job_id, reply in zip(requests, replies, strict=True):
        if not isinstance(reply, JobStatus | Refusal):
            raise reply
        answers[job_id] = reply
    return answers


async def _outcomes(
    kind: str, replies: Mapping[str, Answer], request_ids: Mapping[str, str], events: "EventStream"
) -> dict[str, Answer]:
    """Wait for the event that says how each request ended. A reply says only that it was recorded."""
    is_pending, timeout = _PENDING[kind], options.shared.get().reply_timeout
    awaited = {
        job.job_id: job.seq for job in replies.values() if isinstance(job, JobStatus) and is_pending(job)
    }
    late = f"the {kind} is recorded, but had no effect in {timeout:g} s; `hpc-broker events` will show it"
    outcomes: dict[str, Answer] = dict.fromkeys(awaited, Refusal(Code.UNAVAILABLE, late))
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while awaited:
                match event := await anext(events):
                    case Refused(job_id=str(job_id)) if event.request_id == request_ids[job_id]:
                        outcomes[job_id] = Refusal(event.code, event.message)
                    case JobUpdated(job_id=job_id) if event.request_id == request_ids[job_id]:
                        outcomes[job_id] = event
                    case JobState(job_id=job_id) if event.seq > awaited.get(job_id, event.seq):
                        if is_pending(event) or event.state.final:
                            continue
                        outcomes[job_id] = event
                    case _:
                        continue
                awaited.pop(job_id, None)
    return outcomes


def _report(kind: str, answers: Mapping[str, Answer], json: bool) -> int:
    status = 0
    for job_id, answer in answers.items():
        if isinstance(answer, Refusal):
            output.refusal(job_id, answer)
            status = status or options.exit_status(answer)
        elif json:
            output.print_json(answer)
        elif isinstance(answer, JobUpdated):
            output.say(job_id, "updated:", describe.event(answer)[-1])
        elif answer.state.final or (isinstance(answer, JobState) and kind != "signal"):
            output.say(job_id, "is", describe.state(answer.state))
        else:
            output.say(job_id, f"{kind} recorded")
    return status
