"""A worker with a noisy tenant and a quiet one, and the figures that every case takes."""

import asyncio
import io
import json
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager, closing, redirect_stdout
from itertools import count
from sqlite3 import connect
from statistics import median

from msgspec.json import encode

from benchmarks.harness import IN_FLIGHT, clear
from benchmarks.scale.worker import STALLED
from broker import Client
from broker.amqp import connection
from broker.database.engine import open_database
from sandbox import ports
from tests.support import Rig, Worker, until
from tests.support.servers import Servers

LONG = 7200
# With `defer`, which large sites set, Slurm does not go through its whole queue after each submission.
_CONF = "MaxArraySize=100001\nMaxJobCount=300000\nSchedulerParameters=defer,sched_interval=10,bf_interval=300"
SLURM = {"accounting": False, "min_job_age": 2, "extra_conf": _CONF}
_ids = count()


def pending(lines="true", **fields):
    """A job that stays pending in Slurm, and is not held."""
    return {"cluster": "alpha", "script": f"#!/bin/sh\n#SBATCH --begin=now+7days\n{lines}", **fields}


class Stage(Rig):
    """`seen` counts the noisy tenant's events by the start of their routing key, such as `job.queued`."""

    async def _subscribe(self, name):
        queue = await self.channel.declare_queue(name, durable=True)
        await queue.bind(self.names.events, "quiet.#")
        await queue.consume(self.events.deliver, no_ack=True)

    def spawn_worker(self):
        program = (sys.executable, "-m", "benchmarks.scale.worker")
        log = self.dir / f"worker-{len(self.workers)}.log"
        self.workers.append(Worker(self.write_config(), log, program=program))
        return self.worker

    async def start_worker(self):
        await self.spawn_worker().started(LONG)

    async def _shut_down(self):
        with redirect_stdout(io.StringIO()):  # A rig prints its workers' logs.
            await super()._shut_down()

    async def count_events(self, amqp, topics):
        """On a connection of their own, so that the quiet tenant's events do not queue behind them."""
        self.seen = Counter()

        async def deliver(message):
            self.seen[".".join(message.routing_key.split(".")[1:3])] += 1

        channel = await connection.open_channel(amqp, confirms=False)
        queue = (await channel.queue_declare(exclusive=True)).queue
        for topic in topics:
            await channel.queue_bind(queue, self.names.events, f"a.{topic}.#")
        await channel.basic_consume(queue, deliver, no_ack=True)

    async def until_seen(self, topic, number):
        def check():
            assert self.worker.process.poll() is None, self.worker.log[-3000:]
            return self.seen[topic] >= number

        await until(check, f"{number} events of {topic}", LONG, 0.1)

    async def send(self, requests, in_flight=IN_FLIGHT, **properties):
        """Publish the noisy tenant's requests, without waiting for replies."""
        requests = iter(requests)

        async def sender():
            for request in requests:
                await self.publish(f"a.{request['type']}", encode(request), user_id="sandbox", **properties)

        await asyncio.gather(*(sender() for _ in range(in_flight)))

    async def submit_all(self, jobs, **properties):
        await self.send(({"type": "submit", "job_id": id, "job": job} for id, job in jobs), **properties)

    async def flood(self, requests, number, in_flight=IN_FLIGHT):
        """Send the noisy tenant's queries, and count the replies by their type or their error's code."""
        answers, queue = Counter(), await self.channel.declare_queue(exclusive=True)

        async def deliver(message):
            reply = json.loads(message.body)
            answers[f"answered `{reply.get('code') or reply['type']}`"] += 1

        await queue.consume(deliver, no_ack=True)
        await self.send(requests, in_flight, reply_to=queue.name)
        await until(lambda: answers.total() >= number, "the replies", LONG, 0.1)
        return answers

    @asynccontextmanager
    async def stopped(self):
        """Stop the worker, so that a case can write straight into its database."""
        await self.worker.stop()
        database = open_database(self.settings["database_url"])
        yield database
        await database.close()
        await self.start_worker()

    def sql(self, statement):
        with closing(connect(self.dir / "broker.db", timeout=60)) as db, db:
            return db.execute(statement).fetchall()

    async def quiet_job(self):
        """Milliseconds until a job is `queued`, and for a `get` of it."""
        job_id, began = f"q{next(_ids)}", time.time()
        await self.quiet.submit(job_id, pending())
        while "queued" not in self.events.states(job_id, tenant="quiet"):
            assert time.time() < began + LONG
            await asyncio.sleep(0.002)
        queued = time.time()
        await self.quiet.get(job_id)
        return 1000 * (queued - began), 1000 * (time.time() - queued)

    async def during(self, work):
        """Use the broker as the quiet tenant until `work` is done. It may return figures of its own."""
        began, cpu = time.monotonic(), self.worker.cpu_seconds()
        task, samples = asyncio.ensure_future(work), []
        while not samples or not task.done():
            samples.append(await self.quiet_job())
            await asyncio.wait([task], timeout=0.5)
        figures = {
            "seconds": time.monotonic() - began,
            "worker's CPU s": self.worker.cpu_seconds() - cpu,
            **self.extremes(),
        }
        for column, name in enumerate(("`queued`", "`get`")):
            times = [one[column] for one in samples]
            idle = median(one[column] for one in self.idle)
            figures[f"quiet {name} ms: idle, median, worst"] = [idle, median(times), max(times)]
        return figures | dict(await task or {})

    def extremes(self):
        with self.worker.log_file.open() as log:
            stall = max((json.loads(line) for line in log if STALLED in line), key=lambda entry: entry["ms"])
        return {
            "peak MB": self.worker.megabytes("VmHWM"),
            "longest stall ms": stall["ms"],
            "that stall was in": stall["places"],
        }


@asynccontextmanager
async def two_tenants(box, *, slurm=None, clusters=None, noisy=None, topics=("job",), **settings):
    """Both tenants use one login, so that they share a site's table, commits and polls.

    A case may bring a `slurm` of its own, which is then not emptied afterwards.
    """
    clusters = {"alpha": (slurm or box.slurm).cluster_config()} | (clusters or {})
    tables = {name: table | {"tenants_trust_each_other": True} for name, table in clusters.items()}
    tenant = {"amqp_users": ["sandbox"], "clusters": list(tables)}
    settings["tenants"] = {"a": tenant | (noisy or {}), "quiet": tenant}
    settings["http_listen"] = f"{ports.HOST}:{ports.reserve()}"
    async with (
        Stage(Servers(box, "b"), tables, **settings) as r,
        Client(r.amqp_url, "a", r.names.namespace, timeout=LONG) as r.noisy,
        Client(r.amqp_url, "quiet", r.names.namespace, timeout=LONG) as r.quiet,
        connection.connect(r.amqp_url, "counter") as amqp,
    ):
        await r.count_events(amqp, topics)
        await r.quiet_job()
        r.idle = [await r.quiet_job() for _ in range(10)]
        yield r
    if not slurm:
        await clear(box.slurm)
