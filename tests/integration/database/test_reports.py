"""Lists and sums, against the same done by hand."""

import itertools
import random
from datetime import timedelta

import pytest
import sqlalchemy as sa

from broker.database import costs, reports, sql
from broker.jobs.model import Allocation
from broker.jobs.views import moment
from broker.messages.records import Measure, Record, Usage
from broker.messages.requests import List, SumUsage
from broker.messages.states import State
from tests.integration.database import rows

COUNT = 8000
COMMON = {"states": [State.COMPLETED, State.QUEUED], "cluster": "alpha", "labels": {"study": "x"}}
RARE = {"states": [State.FAILED], "cluster": "beta", "labels": {"study": "x", "odd": "yes"}}
TIMES = {"since": moment(1100), "until": moment(1000 + COUNT / 2 - 100)}


MOSTLY_ON_SQLITE = pytest.mark.parametrize(
    "url", ["sqlite", pytest.param("postgres", marks=pytest.mark.extended)], indirect=True
)


def population():
    """Pairs share a time, so that pages end between equals. One job in 100 has each rare value."""
    chance = random.Random(1).random
    return [
        rows.job(
            f"j{number}",
            at=1000 + number // 2,
            tenant="b" if chance() < 0.1 else "a",
            state=State.FAILED if chance() < 0.01 else State.QUEUED if chance() < 0.3 else State.COMPLETED,
            cluster="beta" if chance() < 0.01 else "alpha",
            labels={"study": "x"} | ({"odd": "yes"} if chance() < 0.01 else {}),
        )
        for number in range(COUNT)
    ]


def by_hand(everyone, request):
    return [
        job
        for job in everyone
        if job.tenant == "a"
        and (not request.states or job.state in request.states)
        and (not request.cluster or job.cluster == request.cluster)
        and all(job.labels.get(key) == value for key, value in request.labels.items())
        and (not request.since or request.since <= moment(job.accepted_at) < request.until)
    ]


def effort(db, function):
    """The function's result, and the database's own count of its work: rows read, or tens of steps."""
    if sql.on_postgres(db):
        read = (
            "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class "
            "WHERE relnamespace = 'public'::regnamespace"
        )
        before = db.exec_driver_sql(read).scalar()
        return function(), db.exec_driver_sql(read).scalar() - before
    steps = itertools.count()
    db.connection.dbapi_connection.set_progress_handler(lambda: next(steps) < 0, 10)
    try:
        return function(), next(steps)
    finally:
        db.connection.dbapi_connection.set_progress_handler(None, 0)


@MOSTLY_ON_SQLITE
async def test_a_page_is_right_and_cheap_at_any_depth_with_every_filter(database):
    everyone = await database.write(rows.add, population(), False)
    everyone.sort(key=lambda job: (job.accepted_at, job.pk), reverse=True)
    if "postgres" in database.address:  # as autovacuum would
        await database.write(lambda db: db.exec_driver_sql("ANALYZE"))

    def check(db):
        for *choices, times in itertools.product(*[({}, COMMON, RARE)] * 3, ({}, TIMES)):
            fields = {name: values[name] for name, values in zip(COMMON, choices, strict=True) if values}
            request = List(limit=10, **fields, **times)
            wanted = by_hand(everyone, request)
            filters = bool(request.states) + bool(request.cluster) + len(request.labels)
            for depth in {0, len(wanted) // 2, max(0, len(wanted) - 5)}:
                before = (wanted[depth - 1].accepted_at, wanted[depth - 1].pk) if depth else None
                found, cost = effort(db, lambda: reports.page(db, "a", request, before))  # noqa: B023
                assert [job.pk for job in found] == [job.pk for job in wanted[depth : depth + 11]], request
                assert 0 < cost < (1500 if filters > 1 else 80), (request, depth)

    await database.write(check)


@MOSTLY_ON_SQLITE
async def test_a_page_by_the_time_of_the_end_is_right_and_cheap(database):
    everyone, chance = population(), random.Random(2)
    for job in everyone:
        job.time += chance.choice((0, 1, 3000))  # so that the order of ends is not that of acceptance
    everyone = await database.write(rows.add, everyone, False)
    everyone.sort(key=lambda job: (job.time, job.pk), reverse=True)
    if "postgres" in database.address:
        await database.write(lambda db: db.exec_driver_sql("ANALYZE"))
    windows = ((1500, 7000), (0, 4000))
    early = {"since": moment(1000), "until": moment(1050)}

    def check(db):
        for *choices, times, (start, end) in itertools.product(
            *[({}, COMMON, RARE)] * 3, ({}, TIMES, early), windows
        ):
            fields = {name: values[name] for name, values in zip(COMMON, choices, strict=True) if values}
            request = List(limit=10, ended_since=moment(start), ended_until=moment(end), **fields, **times)
            wanted = [j for j in by_hand(everyone, request) if j.state.final and start <= j.time < end]
            for depth in {0, max(0, len(wanted) - 15)}:
                before = (wanted[depth - 1].time, wanted[depth - 1].pk) if depth else None
                found, cost = effort(db, lambda: reports.page(db, "a", request, before))  # noqa: B023
                assert [job.pk for job in found] == [job.pk for job in wanted[depth : depth + 11]], request
                if not times and fields.keys() <= {"states"}:
                    assert cost < 150, (request, depth)

    await database.write(check)


async def test_jobs_are_found_by_name_native_id_or_id_without_reading_the_others(database):
    everyone = population()[:3000]
    for number, job in enumerate(everyone):
        job.tenant, job.state, job.name = "a", State.FAILED, f"sample.{number % 1000}" if number % 2 else None
        job.allocations = (Allocation(uid=job.uid, native_id=f"{number // 2}[].server{number % 2}"),)
    await database.write(rows.add, [*everyone, rows.job("j2", tenant="b", name="sample.1")], False)
    if "postgres" in database.address:
        await database.write(lambda db: db.exec_driver_sql("ANALYZE"))

    def check(db):
        for fields, expected in (
            ({"name": "sample.1"}, "j2001 j1001 j1"),
            ({"name": "j2"}, "j2"),
            ({"name": "j1"}, ""),
            ({"native_id": "7"}, "j15 j14"),
            ({"native_id": "7[].server0"}, "j14"),
            ({"job_ids": ["j1", "j2", "absent"]}, "j2 j1"),
            ({"job_ids": ["j1", "j2"], "name": "sample.1"}, "j1"),
        ):
            found, cost = effort(db, lambda: reports.page(db, "a", List(**fields), None))  # noqa: B023
            by_end = reports.page(db, "a", List(ended_since=moment(0), **fields), None)
            assert [job.job_id for job in found] == [job.job_id for job in by_end] == expected.split()
            assert cost < 80, fields

    await database.write(check)


async def test_a_rare_filter_on_ended_jobs_costs_no_more_for_a_longer_history(database):
    old = [rows.job(f"old{n}", n, state=State.FAILED, cluster="beta", labels={"k": "v"}) for n in range(5)]
    await database.write(rows.add, old, False)
    statements = []

    def count(db):
        sa.event.listen(db, "before_cursor_execute", lambda *_: statements.append(None))
        for fields in ({"cluster": "beta"}, {"labels": {"k": "v"}}, {"until": moment(5)}):
            assert len(reports.page(db, "a", List(ended_since=moment(0), **fields), None)) == 5
        return len(statements)

    counts = []
    for first, last in ((10, 300), (300, 3000)):
        newer = [rows.job(f"j{n}", n, state=State.FAILED) for n in range(first, last)]
        await database.write(rows.add, newer, False)
        statements.clear()
        counts.append(await database.read(count))
    assert counts[0] == counts[1] > 0


async def test_a_job_is_listed_from_the_very_times_that_its_status_shows(database):
    chance = random.Random(3).random
    new = [rows.job(f"j{n}", at=1.8e9 + n + chance(), state=State.FAILED) for n in range(40)]
    for job in await database.write(rows.add, new, False):
        shown = moment(job.time)
        for prefix in ("", "ended_"):
            request = List(**{f"{prefix}since": shown, f"{prefix}until": shown + timedelta(microseconds=1)})
            assert [found.pk for found in await database.read(reports.page, "a", request, None)] == [job.pk]


async def test_usage_is_summed_by_any_grouping_for_one_tenant(database, monkeypatch):
    def job(job_id, cpus, account, tenant="a", cluster="alpha", labels=None, **used):
        usage = Usage(elapsed_seconds=3600, allocated_cpus=cpus, **used)
        record = Record(account=account, node_count=1)
        return rows.job(
            job_id, tenant=tenant, cluster=cluster, labels=labels or {}, usage=usage, record=record
        )

    memory = {"allocated_memory_bytes": 1000, "rss_bytes": Measure(peak=250)}
    monday = [
        job("one", 4, "x", labels={"study": "wing"}, cpu_seconds=7200, allocated_gpus=2, **memory),
        job("two", 2, "y", labels={"study": "tail"}),
        job("theirs", 64, "x", tenant="b", labels={"study": "wing"}),
    ]
    tuesday = [job("three", 1, None, cluster="beta")]
    await database.write(rows.add, monday + tuesday)
    await database.write(rows.end, monday, 4 * 86400 + 86399)
    await database.write(rows.end, tuesday, 5 * 86400)

    async def sums(*group_by, **filters):
        found = await database.read(costs.usage, "a", SumUsage(group_by=list(group_by), **filters), 99)
        return [(*row.group.values(), row.jobs, row.core_hours) for row in found]

    (total,) = await database.read(costs.usage, "a", SumUsage(), 99)
    assert (total.jobs, total.core_hours, total.gpu_hours) == (3, 7, 2)
    # An efficiency counts only the jobs for which both what was used and what was given are known.
    assert (total.cpu_efficiency, total.memory_efficiency) == pytest.approx((0.5, 0.25))
    assert await sums("day") == [("1970-01-05", 2, 6), ("1970-01-06", 1, 1)]
    assert await sums("cluster", "account") == [
        ("alpha", "x", 1, 4),
        ("alpha", "y", 1, 2),
        ("beta", None, 1, 1),
    ]
    assert await sums("label:study") == [("tail", 1, 2), ("wing", 1, 4), (None, 1, 1)]
    assert await sums("label:it's", "day", "day", account="y") == [(None, "1970-01-05", 1, 2)]
    for few in (0, 10):  # The label counts as common, and then as rare.
        monkeypatch.setattr(costs, "_FEW_LABELLED", few)
        assert await sums(labels={"study": "wing"}) == [(1, 4)]
        assert await sums(labels={"study": "wing", "other": "x"}) == []
        assert await sums(labels={"study": "wing"}, since=moment(5 * 86400)) == []
    assert await sums(since=moment(5 * 86400)) == await sums(cluster="beta") == [(1, 1)]
    assert await sums(until=moment(5 * 86400)) == [(2, 6)]
    assert await sums(cluster="gamma") == []


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
async def test_a_job_that_moves_between_two_listed_states_is_listed(database):
    """On PostgreSQL, each statement of a query sees what has been committed by then."""
    await database.write(rows.add, [rows.job("moving")], False)
    swap = "UPDATE jobs SET state = CASE state WHEN 'accepted' THEN 'waiting' ELSE 'accepted' END"

    def listed(db):
        def move(_db, _cursor, statement, *_):
            if statement != swap:
                db.exec_driver_sql(swap)

        found = []
        sa.event.listen(db, "after_cursor_execute", move)
        for state in ("accepted", "waiting"):
            db.exec_driver_sql(f"UPDATE jobs SET state = '{state}'")
            found += reports.page(db, "a", List(states=[State.ACCEPTED, State.WAITING]), None)
        return [job.job_id for job in found]

    assert await database.query(listed) == ["moving"] * 2
