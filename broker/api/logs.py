"""Answering `logs`: from the database where that will do, and otherwise through the job's site."""

import sqlalchemy as sa

from broker.api import queries
from broker.api.calls import Caller
from broker.api.turns import FairQueries
from broker.config import Config
from broker.database import sites
from broker.jobs import log_pieces
from broker.jobs.model import PLANNER
from broker.messages.replies import Log, Reply
from broker.messages.requests import Logs
from broker.messages.states import Code, Refusal


def handler(config: Config, fair: FairQueries) -> queries.Handler:
    known_sites = {site.name for site in config.sites()}

    async def answer(caller: Caller, request: Logs) -> Reply:
        found = await fair.look_up(caller, _answer_or_site, config, known_sites, caller.tenant, request)
        if isinstance(found, Log):
            return found
        return await fair.ask(caller, found, request, Log)

    return answer


def _answer_or_site(
    db: sa.Connection, config: Config, known_sites: set[str], tenant: str, request: Logs
) -> Log | str:
    job, _ = queries.find(db, tenant, request.job_id)
    if job.native_id is None and not job.attempts:
        return log_pieces.nothing(request.offset, end=job.outcome is not None)
    if job.paths is None and not job.attempts:
        raise Refusal(Code.NOT_FOUND, f"job {job.job_id} ended too long ago; its details have been removed")
    if job.counts and request.index is None:
        raise Refusal(Code.INVALID, f"job {job.job_id} is an array; name a task with `index`")
    run = job if request.index is None else queries.find(db, tenant, job.job_id, request.index)[1] or job
    attempt = log_pieces.attempt_for(run, request.attempt)
    if attempt is None:
        return log_pieces.nothing(request.offset, end=log_pieces.has_ended(run, None, request.attempt))
    cluster = attempt.cluster or job.cluster
    site = job.site
    if cluster != job.cluster or site == PLANNER:  # The attempt ran at a site that the job has since left.
        site = next((one.name for one in config.sites(tenant) if one.cluster == cluster), str(cluster))
    if site not in known_sites:
        raise Refusal(Code.UNAVAILABLE, f"the job's site, {site}, is no longer in the configuration")
    status = sites.statuses(db).get(site)
    if status and status.source == "ssh":
        raise Refusal(Code.UNAVAILABLE, f"{cluster} cannot be reached at present: {status.cause}")
    return site
