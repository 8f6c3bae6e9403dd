"""The hourly totals give the same sums as the jobs' own rows."""

import asyncio
import random
from collections import defaultdict
from datetime import UTC, datetime

import pytest
from alembic import command

from broker.database import costs, schema, tables
from broker.database.engine import QUERY_CONNECTIONS
from broker.database.tables import COST_FIGURES
from broker.messages.requests import SumUsage
from tests.support import until

START = 1_800_000_000 // 3600 * 3600


def moment(seconds):
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


async def test_sums_stay_right_as_costs_are_added_replaced_and_removed(database):
    chance, rows = random.Random(1), {}

    def cost(job):
        ended = START + chance.choice([chance.randrange(30) * 3600, chance.uniform(0, 30 * 3600)])
        return dict.fromkeys(COST_FIGURES) | {
            "job": job,
            "tenant": chance.choice("ab"),
            "cluster": "alpha",
            "account": chance.choice(["x", "y", None]),
            "day": moment(ended).date().isoformat(),
            "ended": ended,
            "core_seconds": chance.uniform(0, 1e6),
            "gpu_seconds": chance.choice([None] * 30 + [3600.0]),
        }

    for _ in range(15):
        new = {job: cost(job) for job in chance.sample(range(400), 100)}
        gone = chance.sample(range(400), 60)
        await database.write(costs.put, list(new.values()))
        await database.write(costs.remove, gone)
        rows = {job: row for job, row in (rows | new).items() if job not in gone}

        since, until = (chance.choice([None, START + chance.randrange(60) * 1800]) for _ in range(2))
        groups = defaultdict(list)
        for row in rows.values():
            if row["tenant"] == "a" and (since or 0) <= row["ended"] < (until or 2**40):
                groups[row["account"], row["day"]].append(row)
        request = SumUsage(group_by=["account", "day"], since=moment(since), until=moment(until))
        found = {tuple(one.group.values()): one for one in await database.read(costs.usage, "a", request, 99)}
        assert found.keys() == groups.keys()
        for key, group in groups.items():
            assert found[key].jobs == len(group)
            assert found[key].core_hours == pytest.approx(sum(row["core_seconds"] for row in group) / 3600)
            assert found[key].gpu_hours == (sum(bool(row["gpu_seconds"]) for row in group) or None)


async def test_a_job_that_ran_on_two_clusters_is_charged_to_both_and_counted_once(database):
    row = dict.fromkeys(COST_FIGURES) | {"job": 1, "tenant": "a", "account": None, "day": "d", "ended": START}
    parts = [
        row | {"part": 0, "cluster": "beta", "core_seconds": 3600},
        row | {"part": 1, "cluster": "alpha", "core_seconds": 7200},
    ]

    async def sums(**request):
        found = await database.read(costs.usage, "a", SumUsage(**request), 9)
        return [(*one.group.values(), one.jobs, one.core_hours) for one in found]

    for _ in range(2):
        await database.write(costs.put, parts)
    for span in ({}, {"since": moment(START - 1), "until": moment(START + 1)}):
        assert await sums(**span) == [(1, 3)]
        assert await sums(group_by=["cluster"], **span) == [("alpha", 0, 2), ("beta", 1, 1)]
    await database.write(costs.remove, [1])
    assert await sums() == await sums(group_by=["cluster"]) == []


async def test_endless_queries_leave_room_for_the_brokers_own_work_and_stop_when_cancelled(database):
    endless = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    started = []

    def run(db):
        started.append(True)
        db.exec_driver_sql(endless)

    queries = [asyncio.create_task(database.query(run)) for _ in range(QUERY_CONNECTIONS + 12)]
    try:
        await until(lambda: len(started) == QUERY_CONNECTIONS)
        await asyncio.wait_for(database.ping(), 20)
    finally:
        for task in queries:
            task.cancel()
    await asyncio.wait_for(database.query(lambda db: db.exec_driver_sql("SELECT 1")), 20)
    await asyncio.wait(queries)


async def test_the_migration_totals_the_costs_that_the_first_release_stored(url, opened):
    def fill_first_release(db):
        command.upgrade(schema._config(db), "0001")
        row = {"tenant": "a", "cluster": "alpha", "day": "2027-01-15", "core_seconds": 3600}
        db.execute(
            tables.costs.insert(), [row | {"job": job, "ended": START + job * 1000} for job in range(9)]
        )

    database = opened(url)
    await database.write(fill_first_release)
    await database.write(schema.migrate)
    await database.write(costs.remove, [0, 8])

    (total,) = await database.read(costs.usage, "a", SumUsage(), 9)
    assert (total.jobs, total.core_hours, total.gpu_hours) == (7, 7, None)
