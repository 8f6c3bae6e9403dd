"""Budgets: what a tenant has used in a period, and what is reserved for its unfinished jobs.

Usage comes from `cost_totals` and `extra_costs`. A job has a reservation from when it is let through until
its cost is known, or never will be.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from broker.config import Budget
from broker.database import jobs as job_rows
from broker.database import leases, outbox, sql, tables
from broker.database.tables import budget_alerts, cost_totals, costs, extra_costs, jobs, reservations
from broker.jobs import budgets, views
from broker.jobs.budgets import Charge, Decision, Size
from broker.messages.events import BudgetAlert
from broker.messages.operations import BudgetStatus

_FIGURES = ("core_seconds", "gpu_seconds")


class Reservation(NamedTuple):
    charge: Charge
    size: Size


def _measured(figure: str) -> sa.Exists:
    return sa.exists().where(costs.c.job == reservations.c.job, costs.c[figure].is_not(None))


def _total(
    table: sa.Table, figure: str, tenant: str, condition: sa.ColumnElement[bool]
) -> sa.ColumnElement[Any]:
    query = sa.select(sa.func.coalesce(sa.func.sum(table.c[figure]), 0))
    return query.where(table.c.tenant == tenant, condition).scalar_subquery()


def status(db: sa.Connection, tenant: str, budget: Budget, now: float) -> BudgetStatus:
    """One statement reads every figure, so a job whose cost arrives meanwhile counts exactly once."""
    since, _ = budgets.period(budget.per, now)
    hour, day = int(since.timestamp()) // budgets.HOUR, since.date().isoformat()
    used = [
        _total(cost_totals, figure, tenant, cost_totals.c.hour >= hour)
        + _total(extra_costs, figure, tenant, extra_costs.c.day >= day)
        for figure in _FIGURES
    ]
    reserved = [_total(reservations, figure, tenant, ~_measured(figure)) for figure in _FIGURES]
    figures = db.execute(sa.select(*used, *reserved)).one()
    found = budgets.status(budget, now, Charge(*figures[:2]), Charge(*figures[2:]))
    found.alert = max((percent for _, percent in _announced(db, tenant, found)), default=None)
    return found


def _period_key(budget: BudgetStatus) -> str:
    return f"{budget.since:%Y-%m-%d} {budget.per}"


def _announced(db: sa.Connection, tenant: str, budget: BudgetStatus) -> set[tuple[str, int]]:
    """The resource and percentage of each event that was sent for this period and these limits."""
    limits = {resource: balance.limit for _, resource, balance in budgets.balances(budget)}
    query = sa.select(budget_alerts).where(
        budget_alerts.c.tenant == tenant, budget_alerts.c.period == _period_key(budget)
    )
    return {(row.resource, row.percent) for row in db.execute(query) if limits.get(row.resource) == row.hours}


def reserve(
    db: sa.Connection,
    lease: leases.Lease,
    tenant: str,
    budget: Budget,
    now: float,
    changed: Mapping[int, Reservation],
    wanted: Mapping[int, tuple[Charge, Reservation]],
) -> Decision:
    """Store the `changed` reservations, and then those of `wanted` that the budget has room for.

    `wanted` maps each job to a pair: the increase over its stored reservation, and the new reservation. No
    other site reserves any of the tenant's budget until the transaction ends.
    """
    leases.fence(db, lease)
    sql.lock(db, f"budget {tenant}")
    _put(db, tenant, changed)
    _settle(db, tenant, now)
    balance = status(db, tenant, budget, now)
    decision = budgets.decide(balance, {pk: more for pk, (more, _) in wanted.items()})
    _put(db, tenant, {pk: wanted[pk][1] for pk in decision.approved})
    _announce(db, tenant, balance, decision, now)
    return decision


def _put(db: sa.Connection, tenant: str, reserved: Mapping[int, Reservation]) -> None:
    rows = [
        {"job": pk, "tenant": tenant, "cpus": size.cpus, "gpus": size.gpus}
        | dict(zip(_FIGURES, charge, strict=True))
        for pk, (charge, size) in reserved.items()
    ]
    sql.upsert(db, reservations, rows)


def _settle(db: sa.Connection, tenant: str, now: float) -> None:
    """Drop the reservations of jobs that are done.

    Where the scheduler's accounting gave no usage, it is worked out from the job's size and run time.
    """
    query = (
        sa.select(reservations.c.job, reservations.c.cpus, reservations.c.gpus, *map(_measured, _FIGURES))
        .join(jobs, jobs.c.id == reservations.c.job)
        .where(reservations.c.tenant == tenant, sa.text(f"NOT ({tables.OPEN})"))
    )
    done, untold = [], {}
    for pk, cpus, gpus, cores_told, gpus_told in db.execute(query):
        done.append(pk)
        if not cores_told or (gpus and not gpus_told):
            untold[pk] = Size(cpus, gpus), cores_told, gpus_told
    extras = []
    for job in job_rows.by_pk(db, list(untold)):
        size, cores_told, gpus_told = untold[job.pk]
        runs = job_rows.tasks_of(db, job.pk).values() if job.counts else [job]
        core, gpu = budgets.charge(job, runs, size, now, waits=True)
        day = views.moment(job.time).date().isoformat()
        extras.append((tenant, day, 0 if cores_told else core, 0 if gpus_told else gpu))
    _add_extra(db, extras)
    for some in sql.chunks(done):
        db.execute(sa.delete(reservations).where(reservations.c.job.in_(some)))


def keep_costs(db: sa.Connection, pks: Sequence[int]) -> None:
    """Add these jobs' costs to `extra_costs`, before retention removes them.

    A budget's period may be longer than `retention_days`, and the costs must count until it ends.
    """
    sums = (sa.func.coalesce(sa.func.sum(costs.c[figure]), 0) for figure in _FIGURES)
    query = sa.select(costs.c.tenant, costs.c.day, *sums).where(costs.c.job.in_(pks))
    _add_extra(db, [tuple(row) for row in db.execute(query.group_by(costs.c.tenant, costs.c.day))])
    db.execute(sa.delete(reservations).where(reservations.c.job.in_(pks)))


def _add_extra(db: sa.Connection, extras: Sequence[tuple[Any, ...]]) -> None:
    """Each has a tenant, a day, core-seconds and GPU-seconds."""
    if rows := [dict(zip(extra_costs.c.keys(), one, strict=True)) for one in sorted(extras) if any(one[2:])]:
        insert = sql.insert(db, extra_costs)
        sums = {figure: extra_costs.c[figure] + insert.excluded[figure] for figure in _FIGURES}
        db.execute(
            insert.on_conflict_do_update(index_elements=list(extra_costs.primary_key), set_=sums), rows
        )


def _announce(db: sa.Connection, tenant: str, budget: BudgetStatus, decision: Decision, now: float) -> None:
    sent = _announced(db, tenant, budget)
    for _, resource, balance in budgets.balances(budget):
        for percent in budgets.thresholds(balance, resource in decision.exhausted):
            if (resource, percent) in sent:
                continue
            row = {"tenant": tenant, "period": _period_key(budget), "resource": resource}
            db.execute(sa.insert(budget_alerts), row | {"hours": balance.limit, "percent": percent})
            event = BudgetAlert(
                tenant=tenant,
                time=views.moment(now),
                resource=resource,
                percent=percent,
                limit=balance.limit,
                used=balance.used,
                reserved=balance.reserved,
                until=budget.until,
            )
            outbox.add(db, outbox.rows([(None, event)]))
