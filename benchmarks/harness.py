"""The benchmarks' harness: a worker with default settings, and a minimal producer and subscriber.

It does not use the Python client, so that the client's own cost is not measured.
"""

import asyncio
import json
import secrets
import shutil
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from broker.amqp import connection, topology
from broker.amqp.internals import Publisher
from sandbox import ports
from tests.support import Worker, until
from tests.support.rig import toml

SCRIPT = "#!/bin/sh\necho hello\n"
IN_FLIGHT = 200


def submit(job_id, **job):
    return {"type": "submit", "job_id": job_id, "job": {"cluster": "c0", "script": SCRIPT, **job}}


class Harness:
    def __init__(self, directory, settings):
        self.dir, self.settings = directory, settings
        self.names = topology.Names(settings["namespace"])
        self.worker = None
        self.counts = Counter()  # This counts events by the state in their routing key.
        self.first_at = None
        self._awaited = {}

    async def start_worker(self):
        file = self.dir / "broker.toml"
        file.write_text("".join(f"{key} = {toml(value)}\n" for key, value in self.settings.items()))
        self.worker = await Worker(file, self.dir / "worker.log").started()

    async def publish(self, requests):
        """Publish persistent requests, and wait for RabbitMQ to confirm them."""
        requests = iter(requests)

        async def sender():
            for request in requests:
                await self.publisher.publish(
                    f"default.{request['type']}", "", {}, json.dumps(request).encode()
                )

        await asyncio.gather(*(sender() for _ in range(IN_FLIGHT)))

    def when(self, state, count=None, job_id=None):
        """Return a future for the time at which `count` jobs, or the job `job_id`, have reached a state."""
        return self._awaited.setdefault((state, count or job_id), asyncio.get_running_loop().create_future())

    async def deliver(self, message):
        _, kind, *rest = message.routing_key.split(".")
        state = rest[0] if kind == "job" else kind
        self.counts[state] += 1
        if kind == "job":
            self.first_at = self.first_at or time.time()
        for key in (self.counts[state], rest and rest[-1]):
            if key and (future := self._awaited.pop((state, key), None)):
                future.set_result(time.time())

    async def metric(self, name, **labels):
        async with aiohttp.request("GET", f"http://{self.settings['http_listen']}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@asynccontextmanager
async def harness(box, *clusters, postgres=False, worker=True):
    """The clusters are called c0, c1 and so on. With `worker`, this waits until they are all up."""
    async with AsyncExitStack() as stack:
        directory = Path(tempfile.mkdtemp(prefix="benchmark-"))
        stack.callback(shutil.rmtree, directory)
        settings = {
            "amqp_url": box.rabbitmq.url,
            "database_url": box.postgres.create_database()
            if postgres
            else f"sqlite:///{directory}/broker.db",
            "namespace": f"b{secrets.token_hex(4)}",
            "http_listen": f"127.0.0.1:{ports.reserve()}",
            "clusters": {f"c{number}": table for number, table in enumerate(clusters)},
        }
        bench = Harness(directory, settings)
        conn = await stack.enter_async_context(connection.connect(box.rabbitmq.url, "benchmark"))
        await topology.declare(await conn.channel(), bench.names)
        channel = await connection.open_channel(conn)
        bench.publisher = Publisher(channel, bench.names.requests)
        for queue in (*map(bench.names.queue, topology.LANES), bench.names.dead):
            stack.push_async_callback(channel.queue_delete, queue)
        listening = await connection.open_channel(conn, confirms=False)
        queue = (await listening.queue_declare(exclusive=True)).queue
        await listening.queue_bind(queue, bench.names.events, "#")
        await listening.basic_consume(queue, bench.deliver, no_ack=True)
        try:
            if worker:
                await bench.start_worker()
                await until(lambda: len(bench.worker.entries("site up")) == len(clusters), interval=0.2)
            yield bench
        finally:
            if bench.worker:
                await bench.worker.stop()
                assert not bench.worker.faults(), bench.worker.faults()


def listed(cluster):
    """How many unfinished jobs the scheduler itself shows."""
    command = "squeue --me -h -o %i" if cluster.scheduler == "slurm" else "qstat | tail -n +3"
    return len(cluster.account.run(command, check=True).stdout.splitlines())


async def clear(cluster):
    """Remove every job, and wait until the scheduler has forgotten them, so that rounds start alike."""
    slurm = cluster.scheduler == "slurm"
    remove, show = ("scancel --me", "squeue -h -t all -o %i") if slurm else ('qdel -u "$USER"', "qstat")
    await asyncio.to_thread(cluster.account.run, remove, timeout=1800)
    await until(lambda: not cluster.account.run(show, check=True).stdout, "an empty queue", 900, 1)
