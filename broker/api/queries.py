"""Answering queries from the database."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import sqlalchemy as sa
from more_itertools import map_reduce

from broker.api.calls import Caller
from broker.api.turns import FairQueries
from broker.config import ALL_TENANTS, Config
from broker.database import costs, jobs, outbox, outputs, pools, reports, reruns, restrictions, sites
from broker.database.sites import SiteStatus
from broker.jobs import views
from broker.jobs.model import PLANNER, JobRecord, Task
from broker.jobs.phases import Phase
from broker.jobs.restoring import LOST_REQUEST
from broker.jobs.restrictions import Restrictions
from broker.messages.replies import Events, Jobs, JobStatus, Reply, UsageReport
from broker.messages.requests import Get, History, List, SumUsage
from broker.messages.states import Code, Refusal, State
from broker.staging import files

# Takes the caller and the request, and returns the reply or raises a Refusal.
Handler = Callable[[Caller, Any], Awaitable[Reply]]

# A page ends early rather than come near RabbitMQ's limit on a message.
PAGE_BYTES = 4 * 1024**2
MAX_USAGE_ROWS = 20_000
Position = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_UNSENT = (Phase.NEW, Phase.READY, Phase.SENDING)


def handlers(config: Config, fair: FairQueries) -> dict[str, Handler]:
    known_sites = {site.name for site in config.sites()} | {PLANNER}
    return {
        "get": lambda caller, request: fair.look_up(caller, _get, known_sites, caller.tenant, request),
        "list": lambda caller, request: fair.scan(
            caller, "list", _list, known_sites, config.tenant_names(caller.tenant), request
        ),
        "history": lambda caller, request: fair.scan(caller, "history", _history, caller.tenant, request),
        "usage": lambda caller, request: fair.scan(caller, "usage", _usage, config, caller.tenant, request),
    }


def find(
    db: sa.Connection, tenant: str, job_id: str, index: int | None = None
) -> tuple[JobRecord, Task | None]:
    """Another tenant's job is not found, like one that does not exist."""
    job = jobs.find(db, [(tenant, job_id)]).get((tenant, job_id))
    if job is None:
        raise Refusal(Code.NOT_FOUND, f"there is no job {job_id}")
    if index is None:
        return job, None
    if task := jobs.task(db, job.pk, index):
        return job, task
    later = "" if job.native_id or job.outcome else "; an array has its tasks once it is submitted"
    raise Refusal(Code.NOT_FOUND, f"job {job_id} has no task {index}{later}")


def site_obstacle(
    job: JobRecord, known_sites: set[str], statuses: Mapping[str, SiteStatus], restricted: Restrictions
) -> str | None:
    """Why the job's site cannot submit it at present, if the site is the cause."""
    if job.outcome:
        return None
    if job.site not in known_sites:
        return f"its site, {job.site}, is no longer in the configuration"
    if job.phase in (Phase.NEW, Phase.READY) and (why := restricted.obstacle(job.tenant, job.cluster)):
        return why
    status = statuses.get(job.site)
    if status is None or job.phase not in _UNSENT:
        return None
    if status.cause:
        return f"{job.cluster} cannot be used at present: {status.cause}"
    return None if job.admitted else status.held_back.get(job.tenant)


def _statuses(db: sa.Connection, known_sites: set[str], found: list[JobRecord]) -> list[JobStatus]:
    unsent = any(job.phase in _UNSENT for job in found)
    statuses, restricted = (sites.statuses(db), restrictions.read(db)) if unsent else ({}, Restrictions())
    replies = [views.status(job) for job in found]
    # A job that waits at the planner may have been rerun just before its parent's failure cancels it.
    failed = (
        job for job in found if job.state is not State.COMPLETED and (job.outcome or job.site == PLANNER)
    )
    rerun_as = {
        (tenant, job_id): new_id
        for tenant, job_ids in map_reduce(failed, attrgetter("tenant"), attrgetter("job_id")).items()
        for job_id, new_id in reruns.of(db, tenant, job_ids).items()
    }
    for job, reply in zip(found, replies, strict=True):
        reply.rerun_as = rerun_as.get((job.tenant, job.job_id))
        reply.message = site_obstacle(job, known_sites, statuses, restricted) or reply.message
    return replies


def _get(db: sa.Connection, known_sites: set[str], tenant: str, request: Get) -> JobStatus:
    job, task = find(db, tenant, request.job_id, request.index)
    if not task and job.outputs and job.outputs.count > len(job.outputs.files):
        job.outputs.files = files.listing(outputs.get(db, job.pk))
    reply = views.status(job, task) if task else _statuses(db, known_sites, [job])[0]
    if request.request:
        submitted = jobs.requests(db, [job.pk]).get(job.pk, LOST_REQUEST)
        if submitted == LOST_REQUEST:
            raise Refusal(Code.NOT_FOUND, f"the request of job {job.job_id} is no longer stored")
        reply.request = views.without_env_values(submitted)
    return reply


def _list(db: sa.Connection, known_sites: set[str], tenants: list[str], request: List) -> Jobs:
    before = read_cursor(request.cursor, tuple[float, Position])
    found = [job for tenant in tenants for job in reports.page(db, tenant, request, before)]
    found.sort(key=lambda job: reports.position(job, request), reverse=True)
    replies = _statuses(db, known_sites, found[: request.limit])
    for reply in replies:
        reply.outputs = views.summary(reply.outputs)
    count = fitting(len(msgspec.json.encode(reply)) for reply in replies)
    more = count < len(found)
    cursor = msgspec.json.encode(reports.position(found[count - 1], request)).decode() if more else None
    return Jobs(jobs=replies[:count], next_cursor=cursor)


def _history(db: sa.Connection, tenant: str, request: History) -> Events:
    pk = find(db, tenant, request.job_id)[0].pk if request.job_id else None
    since = request.since.timestamp() if request.since else None
    rows = outbox.history(
        db, one_or_all(tenant), pk, since, read_cursor(request.cursor, Position), request.limit + 1
    )
    count = fitting(len(body) for _, body in rows[: request.limit])
    return Events(
        events=[msgspec.json.decode(body) for _, body in rows[:count]],
        next_cursor=str(rows[count - 1][0]) if count < len(rows) else None,
    )


def _usage(db: sa.Connection, config: Config, tenant: str, request: SumUsage) -> UsageReport:
    rows = costs.usage(db, one_or_all(tenant), request, MAX_USAGE_ROWS + 1)
    if len(rows) > MAX_USAGE_ROWS:
        raise Refusal(Code.INVALID, f"`group_by` makes over {MAX_USAGE_ROWS:,} groups; narrow the filters")
    own = {site.name for name in config.tenant_names(tenant) for site in config.sites(name)}
    return UsageReport(rows=rows, pools=[] if request.labels else pools.usage_of(db, own, request))


def one_or_all(tenant: str) -> str | None:
    return None if tenant == ALL_TENANTS else tenant


def read_cursor(text: str | None, kind: Any) -> Any:
    try:
        return None if text is None else msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        raise Refusal(Code.INVALID, "`cursor` is not a `next_cursor` of this kind of request") from None


def fitting(sizes: Iterable[int]) -> int:
    """How many items make a page: at least one, if there is one."""
    count = total = 0
    for size in sizes:
        total += size
        if count and total > PAGE_BYTES:
            break
        count += 1
    return count
