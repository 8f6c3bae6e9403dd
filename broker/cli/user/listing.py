"""`list`."""

from datetime import datetime
from typing import Annotated

from cyclopts import Parameter, validators
from msgspec.structs import asdict

from broker.cli.arguments import filters, options
from broker.cli.render import describe, output
from broker.cli.render.output import Cell
from broker.config import ALL_TENANTS
from broker.messages.replies import JobStatus


async def list_jobs(
    *,
    cluster: filters.Cluster = None,
    chosen: filters.FilterFlags = filters.NONE,
    limit: Annotated[int, Parameter(alias="-n", metavar="N", validator=validators.Number(gte=1))] = 100,
    all: Annotated[bool, Parameter(alias="-a")] = False,
    ids: Annotated[bool, Parameter(alias=("--quiet", "-q"))] = False,
    json: options.Json = False,
) -> None:
    """List jobs, newest first.

    Parameters
    ----------
    limit
        The most to list.
    all
        List all that match.
    ids
        Print only the ids, one on each line.
    """
    if ids and json:
        raise options.UsageError("give --ids or --json, not both")
    queries = chosen.filters(cluster)
    latest: dict[tuple[str, str], tuple[datetime, JobStatus]] = {}
    async with options.connect() as client:
        for query in queries:
            for job in await client.list(**asdict(query), limit=None if all else limit + 1):
                latest[job.tenant, job.job_id] = job.time if query.by_end else job.accepted_at, job
    found = [job for _, job in sorted(latest.values(), key=lambda pair: pair[0], reverse=True)]
    jobs = found if all else found[:limit]
    if json:
        output.print_json(jobs)
    elif ids:
        output.write("".join(f"{job.job_id}\n" for job in jobs).encode())
    elif jobs:
        times = ("ACCEPTED", "ENDED") if queries[-1].by_end else ("ACCEPTED",)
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


def _row(job: JobStatus, with_end: bool) -> tuple[Cell, ...]:
    where = (job.job_id, describe.state(job.state), job.cluster, job.native_id)
    times = [job.accepted_at, job.time if job.state.final else None][: 1 + with_end]
    name = job.name if job.name != job.job_id else None
    return (*where, *map(describe.time, times), describe.elapsed(job), name, describe.detail(job))
