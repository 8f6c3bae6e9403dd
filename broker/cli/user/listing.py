"""`list`."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, NamedTuple

from cyclopts import Parameter, validators

from broker.cli.arguments import options, values
from broker.cli.arguments.descriptions import described
from broker.cli.render import describe, output
from broker.cli.render.output import Cell
from broker.config import ALL_TENANTS
from broker.messages.replies import JobStatus
from broker.messages.requests import List
from broker.messages.states import FINAL_STATES


async def list_jobs(
    *,
    state: Annotated[values.States, described(List, "states")] = (),
    cluster: Annotated[values.Cluster, described(List, "cluster")] = None,
    label: Annotated[values.Labels, described(List, "labels")] = (),
    name: Annotated[str | None, Parameter(metavar="NAME"), described(List, "name")] = None,
    since: values.Moment = None,
    until: values.Moment = None,
    accepted_since: Annotated[values.Moment, described(List, "since")] = None,
    accepted_until: Annotated[values.Moment, described(List, "until")] = None,
    ended_since: Annotated[values.Moment, described(List, "ended_since")] = None,
    ended_until: Annotated[values.Moment, described(List, "ended_until")] = None,
    limit: Annotated[int, Parameter(alias="-n", metavar="N", validator=validators.Number(gte=1))] = 100,
    all: Annotated[bool, Parameter(alias="-a")] = False,
    ids: Annotated[bool, Parameter(alias=("--quiet", "-q"))] = False,
    json: options.Json = False,
) -> None:
    """List jobs, newest first.

    Parameters
    ----------
    since
        Only from this time on, or in this last span, such as 2h. For a final state in --state, such as
        failed, the time of the end counts. Otherwise the time of acceptance does.
    until
        Only before this time, in the same way.
    limit
        The most to list.
    all
        List all that match.
    ids
        Print only the ids, one on each line.
    """
    if ids and json:
        raise options.UsageError("give --ids or --json, not both")
    states, labels = values.states(state), values.pairs("--label", label)
    either = _window("--", since, until)
    accepted = _window("--accepted-", accepted_since, accepted_until)
    ended = _window("--ended-", ended_since, ended_until)
    queries = _queries(states, either, accepted, ended)
    latest: dict[tuple[str, str], tuple[datetime, JobStatus]] = {}
    async with options.connect() as client:
        for query in queries:
            for job in await client.list(
                states=query.states,
                cluster=cluster,
                labels=labels,
                name=name,
                since=query.accepted.since,
                until=query.accepted.until,
                ended_since=query.ended.since,
                ended_until=query.ended.until,
                limit=None if all else limit + 1,
            ):
                latest[job.tenant, job.job_id] = job.time if any(query.ended) else job.accepted_at, job
    found = [job for _, job in sorted(latest.values(), key=lambda pair: pair[0], reverse=True)]
    jobs = found if all else found[:limit]
    if json:
        output.print_json(jobs)
    elif ids:
        output.write("".join(f"{job.job_id}\n" for job in jobs).encode())
    elif jobs:
        times = ("ACCEPTED", "ENDED") if any(queries[-1].ended) else ("ACCEPTED",)
        headers = ("JOB", "STATE", "CLUSTER", "NATIVE ID", *times, "ELAPSED", "NAME", "DETAIL")
        rows = (_row(job, with_end="ENDED" in times) for job in jobs)
        if client.tenant == ALL_TENANTS:
            output.table(
                ("TENANT", *headers), ((job.tenant, *row) for job, row in zip(jobs, rows, strict=True))
            )
        else:
            output.table(headers, rows)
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


class _Query(NamedTuple):
    states: Sequence[str]
    accepted: _Window
    ended: _Window


def _window(prefix: str, since: str | None, until: str | None) -> _Window:
    return _Window(values.moment(f"{prefix}since", since), values.moment(f"{prefix}until", until))


def _queries(states: Sequence[str], either: _Window, accepted: _Window, ended: _Window) -> list[_Query]:
    """Return the queries that make up a list. "Failed since 9:00" means when a job failed, not when it came.

    Unfinished jobs are asked for first, so that one which ends between the two requests is not missed.
    """
    final = [state for state in states if state in FINAL_STATES] if any(either) else []
    rest = [state for state in states if state not in final]
    queries = [_Query(rest, accepted.within(either), ended)] if rest or not final else []
    return [*queries, _Query(final, accepted, ended.within(either))] if final else queries


def _row(job: JobStatus, with_end: bool) -> tuple[Cell, ...]:
    where = (job.job_id, describe.state(job.state), job.cluster, job.native_id)
    times = [job.accepted_at, job.time if job.state.final else None][: 1 + with_end]
    name = job.name if job.name != job.job_id else None
    return (*where, *map(describe.time, times), describe.elapsed(job), name, describe.detail(job))
