"""`usage` through the Python client, with the costs of 500,000 jobs written straight into the database."""

import random
import time
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa
from more_itertools import chunked

from benchmarks.harness import harness
from benchmarks.interfaces.ways import milliseconds
from broker import Client
from broker.database import costs, schema, sql, tables
from broker.database.engine import open_database
from broker.jobs import views
from sandbox import ports

JOBS, DAYS = 500_000, 28


def _add(db, numbers, now, chance):
    rows, labels = [], []
    for number in numbers:
        ended = now - DAYS * 86400 * (1 - number / JOBS)
        job = {"job": number, "tenant": "default"}
        where = {"cluster": f"c{chance.randrange(3)}", "account": f"a{chance.randrange(4)}", "part": 0}
        when = {"ended": ended, "day": f"{views.moment(ended):%F}"}
        rows.append(job | where | when | dict.fromkeys(tables.COST_FIGURES, chance.uniform(1, 3600)))
        for key, value in (("project", f"p{chance.randrange(12)}"), ("batch", str(number // 500))):
            labels.append(job | {"key": key, "value": value, "accepted": ended})
    costs.put(db, rows)
    db.execute(sa.insert(tables.labels), labels)


async def _fill(url):
    database, now, chance = open_database(url), time.time(), random.Random(1)
    await database.write(schema.migrate)
    for numbers in chunked(range(JOBS), 10_000):
        await database.write(_add, numbers, now, chance)
    # PostgreSQL would soon do this by itself.
    await database.write(lambda db: sql.on_postgres(db) and db.exec_driver_sql("ANALYZE"))
    await database.close()


async def measure(box, options):
    queries = {
        "all": {},
        "by day and cluster": {"group_by": ["day", "cluster"]},
        "a week, by account": {"group_by": ["account"], "since": datetime.now(UTC) - timedelta(days=7)},
        "a label of 500 jobs": {"labels": {"batch": "7"}},
        "a label of 42,000 jobs": {"labels": {"project": "p3"}},
        "by a label's values": {"group_by": ["label:project"]},
    }
    figures, down = {}, box.slurm.cluster_config() | {"port": ports.reserve()}
    for name in ("SQLite", "PostgreSQL"):
        async with harness(box, down, postgres=name == "PostgreSQL", worker=False) as bench:
            await _fill(bench.settings["database_url"])
            await bench.start_worker()
            async with Client(box.rabbitmq.url, namespace=bench.settings["namespace"]) as client:
                assert (await client.usage())[0].jobs == JOBS
                for what, query in queries.items():
                    rounds = [await milliseconds(client.usage(**query)) for _ in range(options.rounds)]
                    figures[f"{name}: {what}"] = rounds
    return figures
