"""Reading the requests of many jobs without holding them all."""

from collections.abc import AsyncIterator, Iterable, Iterator

from msgspec.structs import replace

from broker.database import jobs
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase
from broker.messages.job import Job
from broker.services.table import PersistentJobTable

# A page is small enough that working through it blocks the event loop for a fraction of a second.
PAGE_JOBS = 250
PAGE_BYTES = 1024**2


def pages(wanted: Iterable[JobRecord]) -> Iterator[list[JobRecord]]:
    page: list[JobRecord] = []
    weight = 0
    for job in wanted:
        page.append(job)
        weight += job.weight
        if len(page) == PAGE_JOBS or weight >= PAGE_BYTES:
            yield page
            page, weight = [], 0
    if page:
        yield page


async def with_specs(
    table: PersistentJobTable, wanted: Iterable[JobRecord], phase: Phase
) -> AsyncIterator[list[tuple[JobRecord, Job]]]:
    """Yield pages of jobs, each with its request as submitted. A job that has left the phase is left out."""
    for page in pages(wanted):
        specs = await table.database.read(jobs.requests, [job.pk for job in page])
        yield [(job, specs[job.pk]) for job in page if table.has(job, phase)]


def as_it_stands(job: JobRecord, spec: Job) -> Job:
    """The request with its updates, and with a hold or release that came before it was submitted."""
    request = job.current(spec)
    return request if job.hold is None else replace(request, hold=job.hold)
