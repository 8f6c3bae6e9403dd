"""The usage of pools: what their finished allocations were given, and how much of it stayed idle."""

import math
from collections.abc import Collection

import sqlalchemy as sa

from broker.database import jobs as job_rows
from broker.database import reports
from broker.database.tables import jobs
from broker.jobs import usage
from broker.jobs.model import INTERNAL
from broker.messages.replies import PoolUsage
from broker.messages.requests import SumUsage


def usage_of(db: sa.Connection, sites: Collection[str], request: SumUsage) -> list[PoolUsage]:
    query = job_rows.ROWS.where(jobs.c.tenant == INTERNAL, jobs.c.site.in_(sites), jobs.c.trimmed.is_(None))
    query = query.where(
        jobs.c.ended >= reports.seconds(request.since, -math.inf),
        jobs.c.ended < reports.seconds(request.until, math.inf),
    )
    found = [
        job
        for job in job_rows.select(db, query)
        if request.cluster in (None, job.cluster)
        and request.account in (None, job.record and job.record.account)
    ]
    return usage.of_pools(found)
