"""Every request through every interface, on a small and a large input."""

import asyncio
import time
from collections import defaultdict
from contextlib import AsyncExitStack, chdir
from functools import partial
from itertools import count

import sqlalchemy as sa

from benchmarks.harness import clear, harness, submit
from benchmarks.interfaces.cases import CASES, MANY, QUERIES, cancelled, named, waiting
from benchmarks.interfaces.ways import BareAmqp, in_dashboard, milliseconds, run_command
from broker import BlockingClient, Client
from broker.amqp import connection
from broker.config import token_hash
from broker.database import costs, tables
from broker.database.engine import open_database
from broker.jobs import views
from sandbox import ports
from tests.support import until
from tests.support.browser import chromium, tab

TOKEN = "benchmark"
LARGE_LOG = 5_000_000
WAITED_FOR = 20_000
WRITER = "head -c {bytes} /dev/zero | tr '\\0' x; mkdir out; seq {files} | split -l1 - out/"


def add_costs(db):
    """Give every ended job a cost, because this Slurm has no accounting to report one."""
    now = time.time()
    cost = dict.fromkeys(tables.COST_FIGURES, 1800.0) | {"tenant": "default", "cluster": "c0", "part": 0}
    cost |= {"ended": now, "day": f"{views.moment(now):%F}"}
    ended = db.scalars(sa.select(tables.jobs.c.id).where(tables.jobs.c.ended.is_not(None))).all()
    costs.put(db, [cost | {"job": pk} for pk in ended])


async def fill(bench, client):
    """Make the jobs that queries ask about."""
    outputs = [{"glob": "out/", "store": "local"}]
    running = bench.when("running", job_id="running")
    await bench.publish(
        [
            submit("small", script=WRITER.format(bytes=100, files=1), outputs=outputs),
            submit("wordy", script=WRITER.format(bytes=LARGE_LOG, files=MANY), outputs=outputs),
            submit("running", script="trap '' USR1; sleep 3600"),
        ]
    )
    await cancelled(MANY)(client, "large")
    await running
    database = open_database(bench.settings["database_url"])
    await database.write(add_costs)
    await database.close()
    assert all(job.state == "completed" for job in await client.wait_many(["small", "wordy"]))


async def caught_up(bench):
    async def not_busy():
        before = bench.worker.cpu_seconds()
        await asyncio.sleep(0.05)
        return bench.worker.cpu_seconds() - before < 0.015

    await until(not_busy, "the worker to catch up", 600, 0.01)


def ways(case, bare, amqp, blocking, http, browser):
    """For each interface that has this request, a function that times one sample of it."""
    timed = {
        "AMQP": case.messages and (lambda name: milliseconds(bare.send(case.messages(name)))),
        "Client": lambda name: milliseconds(case.call(amqp, name)),
        "BlockingClient": lambda name: milliseconds(asyncio.to_thread(case.call, blocking, name)),
        "HTTP": lambda name: milliseconds(case.call(http, name)),
        "command": case.command and (lambda name: milliseconds(run_command(case.command.format(name=name)))),
        "dashboard": case.page and partial(in_dashboard, browser, case.page),
    }
    return {way: sample for way, sample in timed.items() if sample}


async def samples(bench, client, ways_of, rounds):
    figures, numbers = defaultdict(list), count()
    for words in ("--help", "completion bash"):
        await run_command(words)
        figures[f"{words}: command"] = [await milliseconds(run_command(words)) for _ in range(rounds)]
    for label, case in CASES.items():
        for way, sample in [*ways_of(case).items()] * rounds:
            name = f"s{next(numbers)}"
            if case.before:
                await case.before(client, name)
            if label not in QUERIES:
                await caught_up(bench)
            figures[f"{label}: {way}"].append(await sample(name))
            if case.after:
                await case.after(client, name)
    return figures


async def start(stack, box):
    """Return a harness, and the arguments of a client over RabbitMQ and of one over HTTP."""
    table, address = box.slurm.cluster_config(), f"127.0.0.1:{ports.reserve()}"
    down = table | {"port": ports.reserve()}
    bench = await stack.enter_async_context(harness(box, table, down, worker=False))
    (store := bench.dir / "store").mkdir()
    bench.settings |= {"api_listen": address, "token_hashes": [token_hash(TOKEN)]}
    bench.settings["stores"] = {"local": {"url": store.as_uri()}}
    await bench.start_worker()
    over_amqp = {"amqp_url": box.rabbitmq.url, "namespace": bench.settings["namespace"]}
    return bench, over_amqp, {"url": f"http://{address}", "token": TOKEN}


async def measure(box, options):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        bench, over_amqp, over_http = await start(stack, box)
        amqp, http = await enter(Client(**over_amqp)), await enter(Client(**over_http))
        blocking = stack.enter_context(BlockingClient(**over_amqp))
        bare = await BareAmqp.open(await enter(connection.connect(box.rabbitmq.url, "bare")), bench.names)
        browser = await enter(tab(await enter(chromium()), over_http["url"]))
        await browser.goto(f"/#/none?token={TOKEN}")
        await browser.get_by_text("There is no such page").wait_for()
        await fill(bench, amqp)
        await caught_up(bench)
        stack.enter_context(chdir(bench.dir))
        ways_of = partial(ways, bare=bare, amqp=amqp, blocking=blocking, http=http, browser=browser)
        figures = await samples(bench, amqp, ways_of, options.rounds)
    await clear(box.slurm)
    return figures


async def wait_many(box, options):
    """`wait_many` for jobs that are cancelled while it waits, once, and then for the same ended jobs."""
    job_ids = named("many", WAITED_FOR)
    async with AsyncExitStack() as stack:
        bench, over_amqp, over_http = await start(stack, box)
        amqp = await stack.enter_async_context(Client(**over_amqp))
        http = await stack.enter_async_context(Client(**over_http))
        await waiting(WAITED_FOR)(amqp, "many")
        await caught_up(bench)
        both = asyncio.gather(amqp.wait_many(job_ids), amqp.cancel_labelled({"of": "many"}))
        figures = {"with their cancel": [await milliseconds(both)]}
        await caught_up(bench)
        for way, client in (("ended, AMQP", amqp), ("ended, HTTP", http)):
            figures[way] = [await milliseconds(client.wait_many(job_ids)) for _ in range(options.rounds)]
    return figures
