"""What finished jobs consumed, and totals for each hour that make `usage` quick.

A job has a row for each cluster and account that it ran under. Only the first counts in the number of jobs.
"""

import math
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from more_itertools import map_reduce

from broker.database import reports, sql
from broker.database.tables import COST_FIGURES, cost_totals, costs, labels
from broker.messages.replies import UsageRow
from broker.messages.requests import SumUsage

_HOUR = 3600
# Up to this many jobs with a label are looked up one by one, rather than reading every job of the period.
_FEW_LABELLED = 50_000
_KEYS = "tenant, hour, day, cluster, account, known"
# This bit of `known` marks the totals of rows that are not their job's first.
_EARLIER = 1 << len(COST_FIGURES)
# Jobs share a total only if the same figures are known for them. That way an unknown sum stays NULL, and
# does not become a small number through rounding when jobs are taken out again.
_KNOWN = f"CASE WHEN part = 0 THEN 0 ELSE {_EARLIER} END + " + " + ".join(
    f"CASE WHEN {name} IS NULL THEN 0 ELSE {1 << bit} END" for bit, name in enumerate(COST_FIGURES)
)


def _adjustment(sign: str) -> sa.TextClause:
    summed = ("jobs", *COST_FIGURES)
    return sa.text(f"""
        INSERT INTO cost_totals ({_KEYS}, {", ".join(summed)})
        SELECT tenant, floor(floor(ended) / {_HOUR}), day, coalesce(cluster, ''), coalesce(account, ''),
            {_KNOWN}, {sign}count(*), {", ".join(f"{sign}sum({name})" for name in COST_FIGURES)}
        FROM costs WHERE job IN :jobs GROUP BY 1, 2, 3, 4, 5, 6 ORDER BY 1, 2, 3, 4, 5, 6
        ON CONFLICT ({_KEYS})
        DO UPDATE SET {", ".join(f"{name} = cost_totals.{name} + excluded.{name}" for name in summed)}
    """).bindparams(sa.bindparam("jobs", expanding=True))


_ADD, _SUBTRACT = _adjustment("+"), _adjustment("-")


def put(db: sa.Connection, rows: Sequence[dict[str, Any]]) -> None:
    """Store these jobs' costs, in place of any that they had."""
    by_job = map_reduce(rows, lambda row: row["job"])
    for pks in sql.chunks(list(by_job)):
        remove(db, pks)
        sql.upsert(db, costs, [row for pk in pks for row in by_job[pk]])
        db.execute(_ADD, {"jobs": pks})


def remove(db: sa.Connection, pks: Sequence[int]) -> None:
    if db.execute(_SUBTRACT, {"jobs": pks}).rowcount:
        db.execute(sa.delete(costs).where(costs.c.job.in_(pks)))
        db.execute(sa.delete(cost_totals).where(cost_totals.c.jobs == 0))


def usage(db: sa.Connection, tenant: str | None, request: SumUsage, limit: int) -> list[UsageRow]:
    """Whole hours come from the totals, unless labels are involved. The rest is summed job by job."""
    since, until = reports.seconds(request.since, -math.inf), reports.seconds(request.until, math.inf)
    first = math.ceil(since / _HOUR) if request.since else -(2**40)
    end = math.floor(until / _HOUR) if request.until else 2**40
    if first >= end or request.labels or any(name.startswith("label:") for name in request.group_by):
        parts = [_of_jobs(tenant, request, since, until, _rare_label(db, tenant, request))]
    else:
        parts = [
            _of_hours(tenant, request, first, end),
            *([_of_jobs(tenant, request, since, first * _HOUR)] if request.since else []),
            *([_of_jobs(tenant, request, end * _HOUR, until)] if request.until else []),
        ]
    rows = sa.union_all(*parts).subquery()
    summed, groups = list(rows.c)[: 1 + len(COST_FIGURES)], list(rows.c)[1 + len(COST_FIGURES) :]
    query = sa.select(*map(sa.func.sum, summed), *groups).group_by(*groups)
    query = query.order_by(*(group.nulls_last() for group in groups)).limit(limit)
    return [_usage_row(request.group_by, row) for row in db.execute(query) if row[0] is not None]


def _of_hours(tenant: str | None, request: SumUsage, first: int, end: int) -> sa.Select[*tuple[Any, ...]]:
    groups = [sa.func.nullif(cost_totals.c[name], "") for name in request.group_by]
    count = sa.case((cost_totals.c.known < _EARLIER, cost_totals.c.jobs), else_=0)
    query = _select(cost_totals, count, groups, tenant, request)
    return query.where(cost_totals.c.hour >= first, cost_totals.c.hour < end)


def _with_label(tenant: str | None, key: str, value: str) -> sa.Select[int]:
    return sa.select(labels.c.job).filter_by(tenant=tenant, key=key, value=value)


def _rare_label(db: sa.Connection, tenant: str | None, request: SumUsage) -> str | None:
    """The key of a wanted label that few of the tenant's jobs have, if there is one."""
    for key, value in request.labels.items() if tenant else ():
        if db.execute(_with_label(tenant, key, value).offset(_FEW_LABELLED).limit(1)).first() is None:
            return key
    return None


def _of_jobs(
    tenant: str | None, request: SumUsage, since: float, until: float, rare: str | None = None
) -> sa.Select[*tuple[Any, ...]]:
    source: sa.FromClause = costs
    groups: list[sa.ColumnElement[Any]] = []
    for name in request.group_by:
        if name.startswith("label:"):
            label = labels.alias()
            source = source.outerjoin(
                label, (label.c.job == costs.c.job) & (label.c.key == name.removeprefix("label:"))
            )
            groups.append(label.c.value)
        else:
            groups.append(costs.c[name])
    count = sa.case((costs.c.part == 0, 1), else_=0)
    # The subquery for a rare label already selects by tenant. With a second condition on the tenant, SQLite
    # would read all of the tenant's jobs.
    query = _select(costs, count, groups, None if rare else tenant, request).select_from(source)
    return query.where(
        *([costs.c.job.in_(_with_label(tenant, rare, request.labels[rare]))] if rare else []),
        *reports.has_labels(
            costs.c.job, {key: value for key, value in request.labels.items() if key != rare}
        ),
        *([costs.c.ended >= since] if math.isfinite(since) else []),
        *([costs.c.ended < until] if math.isfinite(until) else []),
    )


def _select(
    table: sa.Table,
    count: sa.ColumnElement[Any],
    groups: Sequence[sa.ColumnElement[Any]],
    tenant: str | None,
    request: SumUsage,
) -> sa.Select[*tuple[Any, ...]]:
    named = (group.label(f"group_{number}") for number, group in enumerate(groups))
    query = sa.select(count.label("jobs"), *(table.c[name] for name in COST_FIGURES), *named)
    wanted = {"tenant": tenant, "cluster": request.cluster, "account": request.account}
    return query.where(*(table.c[name] == value for name, value in wanted.items() if value))


def _usage_row(names: Sequence[str], row: Sequence[Any]) -> UsageRow:
    count, core, gpu, cpu_used, cpu_given, memory_used, memory_given, *values = row
    return UsageRow(
        group=dict(zip(names, values, strict=True)),
        jobs=int(count),
        core_hours=core and core / 3600,
        gpu_hours=gpu and gpu / 3600,
        cpu_efficiency=cpu_used / cpu_given if cpu_given else None,
        memory_efficiency=memory_used / memory_given if memory_given else None,
    )
