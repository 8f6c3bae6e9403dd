"""`status`, `list`, `history` and `events`."""

import asyncio
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Annotated, NamedTuple

from cyclopts import Parameter, validators
from rich.text import Text

from broker.cli.arguments import options, values
from broker.cli.render import describe, output
from broker.cli.render.output import Cell
from broker.messages.records import Record
from broker.messages.replies import JobStatus
from broker.messages.states import FINAL_STATES, Code, Refusal


async def status(
    *job_ids: values.JobId,
    index: Annotated[int | None, Parameter(metavar="N")] = None,
    json: options.Json = False,
) -> int:
    """Show all that is known of jobs.

    Parameters
    ----------
    job_ids
        The jobs.
    index
        One task of an array instead.
    """
    if not job_ids:
        raise options.UsageError("give a job id; `hpc-broker list` shows the jobs")
    async with options.connect() as client:
        asked = (client.get(job_id, index=index) for job_id in job_ids)
        answers = await asyncio.gather(*asked, return_exceptions=True)
    for position, (job_id, answer) in enumerate(zip(job_ids, answers, strict=True)):
        if isinstance(answer, Refusal) and answer.code == Code.NOT_FOUND:
            output.refusal(job_id, answer)
        elif isinstance(answer, BaseException):
            raise answer
        elif json:
            output.print_json(answer)
        else:
            if position:
                output.say()
            output.table(None, ((output.text(name, "bold"), fact) for name, fact in _facts(answer) if fact))
    return int(any(isinstance(answer, Refusal) for answer in answers))


def _facts(job: JobStatus) -> Iterator[tuple[str, Cell]]:
    record = job.record or Record()
    sizes = {"nodes": record.node_count, "cpus": record.cpus, "gpus": record.gpus}
    limits = {
        "memory": describe.size(record.memory_bytes),
        "walltime": describe.span(record.walltime_seconds),
    }
    yield "job", job.job_id if job.index is None else f"{job.job_id}[{job.index}]"
    yield "name", job.name if job.name != job.job_id else None
    yield "state", describe.standing(job)
    yield "cluster", job.cluster
    yield "placed", job.placement
    yield "native id", job.native_id
    yield "queue", record.queue
    yield "account", record.account
    yield "qos", record.qos
    yield "resources", describe.pairs({name: value for name, value in (sizes | limits).items() if value})
    yield "nodes", record.nodes
    yield "labels", describe.pairs(job.labels)
    yield "accepted", describe.time(job.accepted_at)
    yield "expected start", describe.time(record.expected_start)
    yield "started", describe.time(record.started_at)
    yield "ended", describe.time(record.ended_at or (job.time if job.state.final else None))
    yield ("usage", describe.usage(job.usage)) if job.usage else ("elapsed", describe.elapsed(job))
    yield "workdir", job.workdir
    yield "stdout", job.stdout
    yield "stderr", job.stderr
    for position, file in enumerate(job.outputs.files if job.outputs else ()):
        yield "" if position else "outputs", f"{file.store}:{file.key} ({describe.size(file.size)})"
    for position, line in enumerate((job.stderr_tail or "").splitlines()):
        yield "" if position else "stderr ends", line.expandtabs()


async def list_jobs(
    *,
    state: values.States = (),
    cluster: values.Cluster = None,
    label: values.Labels = (),
    since: values.Moment = None,
    until: values.Moment = None,
    accepted_since: values.Moment = None,
    accepted_until: values.Moment = None,
    ended_since: values.Moment = None,
    ended_until: values.Moment = None,
    limit: Annotated[int, Parameter(alias="-n", metavar="N", validator=validators.Number(gte=1))] = 100,
    all: Annotated[bool, Parameter(alias="-a")] = False,
    json: options.Json = False,
) -> None:
    """List jobs, newest first.

    Parameters
    ----------
    state
        Only those in these states.
    cluster
        Only those on this cluster.
    label
        Only those with all these labels.
    since
        Only from this time on, or in this last span, such as 2h. For a final state in --state, such as
        failed, the time of the end counts. Otherwise the time of acceptance does.
    until
        Only before this time, in the same way.
    accepted_since
        Only those accepted from this time on, whatever their state.
    accepted_until
        Only those accepted before this time.
    ended_since
        Only those that ended from this time on.
    ended_until
        Only those that ended before this time.
    limit
        The most to list.
    all
        List all that match.
    """
    states, labels = values.states(state), values.pairs("--label", label)
    either = _window("--", since, until)
    accepted = _window("--accepted-", accepted_since, accepted_until)
    ended = _window("--ended-", ended_since, ended_until)
    questions = _questions(states, either, accepted, ended)
    latest: dict[str, tuple[datetime, JobStatus]] = {}
    async with options.connect() as client:
        for question in questions:
            for job in await client.list(
                states=question.states,
                cluster=cluster,
                labels=labels,
                since=question.accepted.since,
                until=question.accepted.until,
                ended_since=question.ended.since,
                ended_until=question.ended.until,
                limit=None if all else limit + 1,
            ):
                latest[job.job_id] = job.time if any(question.ended) else job.accepted_at, job
    found = [job for _, job in sorted(latest.values(), key=lambda pair: pair[0], reverse=True)]
    jobs = found if all else found[:limit]
    if json:
        output.print_json(jobs)
    elif jobs:
        times = ("ACCEPTED", "ENDED") if any(questions[-1].ended) else ("ACCEPTED",)
        headers = ("JOB", "STATE", "CLUSTER", "NATIVE ID", *times, "ELAPSED", "NAME", "DETAIL")
        output.table(headers, (_row(job, with_end="ENDED" in times) for job in jobs))
    else:
        output.note("no jobs")
    if len(found) > len(jobs):
        output.note(f"these are the newest {limit:,}; --all lists the rest too")


class _Window(NamedTuple):
    since: datetime | None
    until: datetime | None

    def within(self, other: "_Window") -> "_Window":
        return _Window(
            max(filter(None, (self.since, other.since)), default=None),
            min(filter(None, (self.until, other.until)), default=None),
        )


class _Question(NamedTuple):
    states: Sequence[str]
    accepted: _Window
    ended: _Window


def _window(prefix: str, since: str | None, until: str | None) -> _Window:
    return _Window(values.moment(f"{prefix}since", since), values.moment(f"{prefix}until", until))


def _questions(states: Sequence[str], either: _Window, accepted: _Window, ended: _Window) -> list[_Question]:
    """The requests that make up a list. "Failed since 9:00" asks when a job failed, not when it came.

    Unfinished jobs are asked for first, so that one which ends between the two requests is not missed.
    """
    final = [state for state in states if state in FINAL_STATES] if any(either) else []
    rest = [state for state in states if state not in final]
    questions = [_Question(rest, accepted.within(either), ended)] if rest or not final else []
    return [*questions, _Question(final, accepted, ended.within(either))] if final else questions


def _row(job: JobStatus, with_end: bool) -> tuple[Cell, ...]:
    where = (job.job_id, describe.state(job.state), job.cluster, job.native_id)
    times = [job.accepted_at, job.time if job.state.final else None][: 1 + with_end]
    name = job.name if job.name != job.job_id else None
    return (*where, *map(describe.time, times), describe.elapsed(job), name, describe.detail(job))


async def history(
    job_id: Annotated[str | None, Parameter(metavar="JOB_ID")] = None,
    /,
    *,
    since: values.Moment = None,
    json: options.Json = False,
) -> None:
    """Show past events, oldest first.

    Parameters
    ----------
    job_id
        Only this job's changes of state. Without it, all the tenant's events.
    since
        Only from this time on, or in this last span, such as 2h.
    """
    start = values.moment("--since", since)
    async with options.connect() as client:
        past = await client.history(job_id, since=start)
    if json:
        output.print_json(past)
    elif past:
        rows = ((describe.time(event.time), *describe.event(event)) for event in past)
        output.table(("TIME", "JOB", "EVENT", "CLUSTER", "DETAIL"), rows)
    else:
        output.note("no events")


async def events(
    *job_ids: values.JobId,
    state: values.States = (),
    cluster: values.Cluster = None,
    label: values.Labels = (),
    since: values.Moment = None,
    tasks: Annotated[bool, Parameter(negative="--no-tasks")] = True,
    operators: bool = False,
    json: options.Json = False,
) -> None:
    """Show events as they happen, until Ctrl-C.

    Parameters
    ----------
    job_ids
        Only these jobs'.
    state
        Only changes to these states.
    cluster
        Only on this cluster.
    label
        Only of jobs with all these labels.
    since
        First catch up from this time, or on this last span, such as 2h.
    tasks
        Include the tasks of arrays.
    operators
        Include the health of clusters and nodes.
    """
    states, labels = values.states(state), values.pairs("--label", label)
    start = values.moment("--since", since)
    widths = [16, 10, 6]
    async with (
        options.connect() as client,
        client.events(
            job_ids,
            states=states,
            cluster=cluster,
            labels=labels,
            since=start,
            tasks=tasks,
            operators=operators,
        ) as stream,
    ):
        async for event in stream:
            if json:
                output.print_json(event)
                continue
            *cells, detail = map(output.text, describe.event(event))
            widths = [max(width, min(cell.cell_len, 40)) for width, cell in zip(widths, cells, strict=True)]
            for width, cell in zip(widths, cells, strict=True):
                cell.pad_right(max(0, width - cell.cell_len))
            shown = Text("  ").join([output.text(describe.time(event.time), "dim"), *cells, detail])
            shown.rstrip()
            output.say(shown)
