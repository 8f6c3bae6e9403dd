"""Controls by filter, budgets and the audit trail, on both databases and with chosen times."""

import random
from datetime import UTC, datetime

import sqlalchemy as sa

from broker import config
from broker.api import bulk
from broker.api.calls import Caller, Command
from broker.database import audit, budgets, filters, reports, retention, tables
from broker.database.budgets import Reservation
from broker.jobs.budgets import Charge, Size
from broker.jobs.evidence import Exit
from broker.jobs.model import Attempt, Outcome
from broker.jobs.phases import Phase
from broker.messages.operations import AuditEntry
from broker.messages.records import Usage
from broker.messages.requests import Bulk, Filter, List, ReadAudit
from broker.messages.states import State
from tests.integration.database import rows

JANUARY, FEBRUARY = (datetime(2027, month, 1, tzinfo=UTC).timestamp() for month in (1, 2))
BUDGET = config.Budget(core_hours=10, gpu_hours=10)


def moment(seconds):
    return datetime.fromtimestamp(seconds, UTC)


async def test_a_filter_counts_the_jobs_that_a_list_has(database):
    pick = random.Random(1).choice
    jobs = [
        rows.job(f"j{n}", 1000.0 + n, labels={"k": pick("xy")}, name=pick([None, "j3"]), cluster=pick("cd"))
        for n in range(60)
    ]
    choices = {
        "states": [[State.REJECTED], [State.ACCEPTED, State.QUEUED]],
        "cluster": ["c"],
        "labels": [{"k": "x"}],
        "name": ["j3", "j4"],
        "job_ids": [[], ["j3", "j40"]],
        "since": [moment(1010)],
        "until": [moment(1040)],
        "ended_since": [moment(2000), moment(2001)],
        "ended_until": [moment(2001)],
    }

    def check(db):
        rows.end(db, rows.add(db, jobs)[::2], 2000)
        for _ in range(60):
            fields = {name: pick(values) for name, values in choices.items() if pick([0, 0, 0, 1])}
            listed = reports.page(db, "a", List(**fields), None)
            assert sum(filters.count(db, "a", Filter(**fields), None).values()) == len(listed), fields

    await database.write(check)


async def test_a_bulk_request_goes_in_pieces_and_a_repeat_acts_on_nothing_more(database):
    settings = config.parse({"tenants": {"a": {}, "b": {}}})
    jobs = [rows.job(f"j{n}", 1000.0 + n // 2, tenant="a" if n < 1100 else "b") for n in range(1103)]

    def piece(db, cursor, request_id):
        request = Bulk(action="cancel", filter=Filter(), cursor=cursor, request_id=request_id)
        return bulk.record(db, settings, None, Command(Caller("_"), request), request).reply

    await database.write(rows.add, jobs, False)
    first = await database.write(piece, None, "1")
    assert await database.write(piece, None, "1") == first
    await database.write(rows.add, [rows.job("late", 2**32, tenant="b")], False)
    second = await database.write(piece, first.next_cursor, "2")
    last = await database.write(piece, second.next_cursor, "3")
    assert ([first.done, second.done, last.done], last.next_cursor) == ([1000, 100, 3], None)
    recorded = await database.read(lambda db: db.execute(sa.select(tables.controls.c.job_id)).scalars().all())
    assert sorted(recorded) == sorted(job.job_id for job in jobs)


def reserve(db, now, job, core_hours, gpu_hours=0):
    charge = Charge(core_hours * 3600, gpu_hours * 3600)
    wanted = {job.pk: (charge, Reservation(charge, Size(1, bool(gpu_hours))))}
    return bool(budgets.reserve(db, rows.lease(db), "a", BUDGET, now, {}, wanted).approved)


def alerts(db):
    return db.execute(sa.select(sa.func.count()).where(tables.events.c.type == "tenant.budget")).scalar()


async def test_usage_counts_past_retention_until_the_month_turns(database):
    def check(db):
        spent, waiting = (
            rows.job("spent", usage=Usage(elapsed_seconds=9 * 3600, allocated_cpus=1)),
            rows.job("next"),
        )
        rows.add(db, [spent, waiting])
        rows.end(db, [spent], JANUARY + 5)
        rows.send_all(db)
        db.execute(sa.update(tables.jobs).where(tables.jobs.c.id == spent.pk).values(phase="done"))
        assert not reserve(db, JANUARY + 10, waiting, 2)
        retention.trim(db, JANUARY + 10)
        assert not db.execute(sa.select(tables.costs)).all()
        assert not reserve(db, FEBRUARY - 1, waiting, 2)
        assert alerts(db) == 2
        assert reserve(db, FEBRUARY, waiting, 8)
        assert alerts(db) == 3

    await database.write(check)


async def test_what_accounting_does_not_tell_is_worked_out_from_the_job(database):
    def check(db):
        ran = Attempt(
            allocation="x", started_at=JANUARY, exit=Exit(0, JANUARY + 7200), outcome=Outcome(State.COMPLETED)
        )
        job = rows.job("untold", JANUARY + 7200, attempts=(ran,), state=State.COMPLETED, phase=Phase.DONE)
        rows.add(db, [job, other := rows.job("other")], announced=False)
        assert reserve(db, JANUARY, job, 9, 9)
        assert reserve(db, JANUARY + 7200, other, 8)
        status = budgets.status(db, "a", BUDGET, JANUARY + 7200)
        assert [(one.used, one.reserved) for one in (status.core_hours, status.gpu_hours)] == [(2, 8), (2, 0)]

    await database.write(check)


async def test_the_audit_trail_is_trimmed_by_age(database):
    def check(db):
        entries = [
            AuditEntry(time=moment(at), tenant="a", via="amqp", request={"type": "hold"}) for at in (1, 9)
        ]
        audit.add(db, [(entry, [("a", "j")]) for entry in entries])
        assert len(audit.page(db, "a", ReadAudit(job_id="j"), None, 10)) == 2
        assert not audit.page(db, "b", ReadAudit(job_id="j"), None, 10)
        assert not audit.trim(db, 5)
        assert (
            len(audit.page(db, None, ReadAudit(), None, 10))
            == len(db.execute(sa.select(tables.audit_jobs)).all())
            == 1
        )

    await database.write(check)
