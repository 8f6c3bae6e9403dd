"""How long the dashboard takes with 500,000 jobs in the database, for each call and for each page."""

import asyncio
import random
import time
from functools import partial

import aiohttp
import msgspec
import sqlalchemy as sa
from more_itertools import chunked

from benchmarks.interfaces.ways import milliseconds
from broker.config import token_hash
from broker.database import costs, jobs, outbox, schema, sql, tables
from broker.database.engine import open_database
from broker.jobs import views
from broker.jobs.model import Allocation, Outcome, Task
from broker.jobs.phases import Phase
from broker.messages.job import After, Job
from broker.messages.states import State
from sandbox import ports
from tests.integration.database import rows
from tests.support import Rig
from tests.support.browser import chromium, tab
from tests.support.servers import Servers

JOBS, TASKS, DAYS = 500_000, 100_000, 28
_ENDS = [State.COMPLETED] * 17 + [State.FAILED] * 2 + [State.CANCELLED]
_CALLS = (
    "jobs?limit=50",
    "jobs?limit=50&states=failed&labels=project=p3",
    "dashboard/activity?hours=24",
    "dashboard/activity?hours=720",
    "dashboard/attention",
    "dashboard/search?text=job-0001234",
    "dashboard/search?text=sample",
    "dashboard/search?text=nothing",
    "dashboard/graph?job_id=job-0001005",
    "dashboard/timeline?job_id=array",
    "dashboard/tasks?job_id=array",
    "dashboard/tasks?job_id=array&state=failed",
    "clusters",
    "usage?group_by=day&group_by=cluster",
    "usage?group_by=day&group_by=label:project",
)
# Each page, and what is there once it has all been drawn.
_PAGES = {
    "": ".plot",
    "?hours=720": ".plot",
    "jobs": "[data-row]",
    "jobs?state=failed&label=project=p3": "[data-row]",
    "jobs?q=sample-77": "[data-row]",
    "jobs/default/array": ".cells",
    "usage": ".plot",
    "usage?by=label:project": ".plot",
}


def _arrival(number, now, chance):
    """One job in ten is unfinished. Their phase keeps the site from them, so the worker only answers."""
    accepted = now - 3600 - DAYS * 86400 * (1 - number / JOBS)
    labels = {"project": f"p{chance.randrange(12)}", "batch": str(number // 500)}
    fields = {
        "tenant": "default",
        "labels": labels,
        "name": f"sample-{chance.randrange(JOBS)}",
    }
    job = rows.job(f"job-{number:07}", accepted, state=State.QUEUED, phase=Phase.SWEPT, **fields)
    job.allocations = (Allocation(uid=job.uid, phase=Phase.DONE, native_id=str(number)),)
    if number < JOBS * 0.9:
        job.state, job.time = chance.choice(_ENDS), accepted + chance.uniform(1, 3600)
        job.outcome = Outcome(job.state)
    after = [After(job_id=f"job-{number - 1:07}")] if number % 10 else []
    return jobs.Arrival(job, Job(script="true", after=after), "")


def _add_events(db, announced):
    outbox.add(db, [row | {"sent": True} for row in outbox.rows(announced)])


def _add(db, new):
    added = jobs.add(db, new)
    _add_events(db, ((job, views.event(job, job)) for job in added))
    figures = dict.fromkeys(tables.COST_FIGURES, 1800.0) | {
        "tenant": "default",
        "cluster": "alpha",
        "part": 0,
    }
    ends = {job.pk: job.time for job in added if job.outcome}
    costs.put(
        db, [figures | {"job": pk, "ended": at, "day": f"{views.moment(at):%F}"} for pk, at in ends.items()]
    )


def _add_tasks(db, job, indexes):
    tasks = [Task(index=index, state=State.COMPLETED, time=job.time) for index in indexes]
    stored = [{"job": job.pk, "number": one.index, "data": msgspec.msgpack.encode(one)} for one in tasks]
    db.execute(sa.insert(tables.tasks), stored)
    _add_events(db, ((job, views.event(job, task)) for task in tasks))


async def add_array(database):
    fields = {"state": State.RUNNING, "phase": Phase.SWEPT, "counts": {"completed": TASKS}}
    job = rows.job("array", time.time(), tenant="default", **fields)
    await database.write(_add, [jobs.Arrival(job, Job(script="true"), "")])
    for some in chunked(range(TASKS), 5000):
        await database.write(_add_tasks, job, some)


async def fill(url):
    database = open_database(url)
    arrival = partial(_arrival, now=time.time(), chance=random.Random(1))
    await database.write(schema.migrate)
    for some in chunked(range(JOBS), 5000):
        await database.write(_add, list(map(arrival, some)))
    await add_array(database)
    # PostgreSQL would soon do this by itself.
    await database.write(lambda db: sql.on_postgres(db) and db.exec_driver_sql("ANALYZE"))
    await database.close()


async def _calls(url, rounds):
    async with aiohttp.ClientSession(headers={"Authorization": "Bearer b"}, raise_for_status=True) as session:

        async def call(path, body=None):
            async with session.request("POST" if body else "GET", f"{url}/v1/{path}", json=body) as response:
                await response.read()

        calls = {path: partial(call, path) for path in _CALLS}
        calls["count"] = partial(call, "count", {"filter": {}})
        calls["count, by label"] = partial(call, "count", {"filter": {"labels": {"project": "p3"}}})
        return {name: [await milliseconds(one()) for _ in range(rounds)] for name, one in calls.items()}


async def _pages(url, rounds):
    async with chromium() as browser, tab(browser, url) as page:

        async def draw(route):
            await page.evaluate("route => { location.hash = route }", f"#/{route}")
            await page.locator(_PAGES[route]).first.wait_for()

        await page.goto("/#/tenants?token=b")
        figures = {f"page #/{route}": [] for route in _PAGES}
        for route in [*_PAGES] * rounds:
            await page.goto("/#/none")
            await page.get_by_text("There is no such page").wait_for()
            figures[f"page #/{route}"].append(await milliseconds(draw(route)))
        return figures


async def timings(servers, database_url, rounds):
    address = f"127.0.0.1:{ports.reserve()}"
    settings = {"database": database_url, "api_listen": address, "token_hashes": [token_hash("b")]}
    async with Rig(servers, {"alpha": await asyncio.to_thread(servers.table, "slurm")}, **settings):
        return await _calls(f"http://{address}", rounds) | await _pages(f"http://{address}", rounds)


async def measure(box, options):
    servers, figures = Servers(box, "b"), {}
    for name, url in (
        ("SQLite", f"sqlite:///{box.dir}/dashboard.db"),
        ("PostgreSQL", servers.new_postgres_url()),
    ):
        await fill(url)
        figures |= {
            f"{name}: {what}": ms for what, ms in (await timings(servers, url, options.rounds)).items()
        }
    return figures
