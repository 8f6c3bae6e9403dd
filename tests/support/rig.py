"""A namespace of its own, with its config, database, workers, client and subscriber."""

import asyncio
import json
import secrets
import shlex
import shutil
import tempfile
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import aio_pika
from aiormq.exceptions import ConnectionInternalError, DeliveryError

from broker import Client, config
from broker.amqp import topology
from broker.amqp.connection import FAULTS, connect
from broker.executors.registry import executor_for
from broker.ssh.pool import ShellPool
from tests.support.events import EventLog
from tests.support.waiting import PATIENCE, until
from tests.support.worker import Worker

# These script lines wait for `Rig.open_gate`. They give up after about four minutes, so that a failed test
# leaves no job running for ever.
GATE = 'gate=0; while [ ! -e go ] && [ "$gate" -lt 1200 ]; do sleep 0.2; gate=$((gate + 1)); done\n'


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


class Rig:
    """`clusters` is "slurm", "sge", a list of those, or tables by name. `database` is "sqlite", "postgres"
    or a URL. `settings` go in at the top of the config. The client and the subscriber use `direct_url`.

    Leaving it checks that no worker logged a fault and that all events kept their promises.
    """

    def __init__(
        self, servers, clusters="slurm", *, database="sqlite", workers=1, direct_url=None, **settings
    ):
        self._servers, self._clusters, self._database = servers, clusters, database
        self._first_workers, self._direct_url, self.settings = workers, direct_url, settings
        self.names = topology.Names(settings.setdefault("namespace", f"t{secrets.token_hex(5)}"))
        self.workers = []
        self.events = EventLog()
        self._links = {}
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            self.dir = Path(tempfile.mkdtemp(prefix="rig-"))
            stack.callback(shutil.rmtree, self.dir)
            await asyncio.to_thread(self._settle)
            self.config_file = self.write_config()
            self.amqp_url = self._direct_url or self._servers.amqp_url
            await until(self._make_queues, "RabbitMQ to make the queues")
            self.connection = await stack.enter_async_context(await aio_pika.connect_robust(self.amqp_url))
            self.channel = await self.connection.channel()
            # After it reconnects, this channel declares again only what was declared through it.
            await topology.declare(self.channel, self.names)
            stack.push_async_callback(self._remove_queues)
            await self._subscribe(f"log.{self.names.namespace}")
            self.client = await stack.enter_async_context(
                Client(self.amqp_url, namespace=self.names.namespace)
            )
            stack.push_async_callback(self._shut_down)
            await asyncio.gather(*(self.start_worker() for _ in range(self._first_workers)))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def _make_queues(self):
        # On a starved machine RabbitMQ can give up on a new quorum queue, and close the connection. Workers
        # try again too.
        with suppress(ConnectionInternalError):
            async with connect(self.amqp_url, "rig") as amqp:
                await topology.declare(await amqp.channel(), self.names)
            return True

    async def _subscribe(self, name):
        queue = await self.channel.declare_queue(name, durable=True)
        await queue.bind(self.names.events, "#")
        await queue.consume(self.events.deliver, no_ack=True)

    def _settle(self):
        servers, clusters = self._servers, self._clusters
        if not isinstance(clusters, dict):
            names = [clusters] if isinstance(clusters, str) else clusters
            clusters = {name: servers.table(name) for name in names}
        urls = {"sqlite": lambda: f"sqlite:///{self.dir}/broker.db", "postgres": servers.new_postgres_url}
        self.settings["database_url"] = urls.get(self._database, lambda: self._database)()
        self.settings["clusters"] = clusters
        if "amqp_url" not in self.settings:
            self.settings["amqp_url"] = self._direct_url or servers.amqp_url
        self.cluster = next(iter(clusters))  # where jobs go unless they say otherwise

    def write_config(self, **overrides):
        file = self.dir / f"broker-{secrets.token_hex(3)}.toml"
        file.write_text(
            "".join(f"{key} = {toml(value)}\n" for key, value in (self.settings | overrides).items())
        )
        return file

    def spawn_worker(self, env=None, **overrides):
        """A worker with these top-level settings changed. Returns before it has started."""
        worker = Worker(self.write_config(**overrides), self.dir / f"worker-{len(self.workers)}.log", env)
        self.workers.append(worker)
        return worker

    async def start_worker(self, env=None, **overrides):
        return await self.spawn_worker(env, **overrides).started()

    @property
    def worker(self):
        return self.workers[-1]

    async def submit(self, script="true", job_id=None, **job):
        """Returns the job's id. `cluster=None` leaves the choice to the broker."""
        job_id = job_id or f"j{secrets.token_hex(5)}"
        await self.client.submit(job_id, {"script": script, "cluster": self.cluster, **job})
        return job_id

    async def run(self, script="true", timeout=PATIENCE, **job):
        """Submit, wait for the final event, and return the job's status."""
        return await self.end(await self.submit(script, **job), timeout)

    async def end(self, job_id, timeout=PATIENCE):
        await self.events.end(job_id, timeout=timeout)
        return await self.client.get(job_id)

    async def status_when(self, job_id, condition, timeout=PATIENCE):
        """Wait until the job's status meets the condition, and return it."""

        async def check():
            return condition(status := await self.client.get(job_id)) and status

        return await until(check, f"the status of {job_id}", timeout, 0.2)

    async def sh(self, command, cluster=None):
        """Run a line on a login node, as the broker's login, and return its output. It must succeed."""
        cluster = cluster or self.cluster
        if cluster not in self._links:
            settings = config.parse(self.settings).clusters[cluster]
            self._links[cluster] = ShellPool(settings, executor_for(settings).prelude)
        async with self._links[cluster].shell() as shell:
            answer = await shell.run(f"cd; run {shlex.quote(command)}", 60)
        (out,), (err,) = answer.of("out"), answer.of("err")
        assert err.fields == ["0"], f"{command}: {err.text}"
        return out.text

    async def read(self, status, path=None):
        """A file in the job's working directory, by default its standard output. Empty if it is missing."""
        file = shlex.quote(path or status.stdout)
        return await self.sh(f"cd {shlex.quote(status.workdir)} && {{ cat {file} || :; }}", status.cluster)

    async def open_gate(self, job_id):
        status = await self.client.get(job_id)
        await self.sh(f"touch {shlex.quote(status.workdir)}/go", status.cluster)

    async def publish(self, routing_key, body, exchange=None, **properties):
        """Send a request as a plain AMQP client would."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        name = self.names.requests if exchange is None else exchange
        target = await self.channel.get_exchange(name, ensure=False)
        await target.publish(aio_pika.Message(body, delivery_mode=2, **properties), routing_key)

    async def announce(self, routing_key, body, headers):
        """Send an event as a worker would: again, if RabbitMQ refuses it."""

        async def confirmed():
            # It refuses what is routed to a queue that has just ended, such as a departed client's.
            with suppress(DeliveryError):
                await self.publish(routing_key, body, self.names.events, headers=headers)
                return True

        await until(confirmed, "RabbitMQ to take the event")

    async def ask(self, routing_key, body, exchange=None, **properties):
        """Send a request as `publish` does, and return the reply as it is delivered."""
        replies = asyncio.Queue()
        queue = await self.channel.declare_queue(exclusive=True)
        tag = await queue.consume(replies.put, no_ack=True)
        await self.publish(routing_key, body, exchange, reply_to=queue.name, **properties)
        try:
            return await asyncio.wait_for(replies.get(), PATIENCE)
        finally:
            await queue.cancel(tag)
            await queue.delete(if_unused=False, if_empty=False)

    async def _shut_down(self):
        await asyncio.gather(*(worker.kill() for worker in self.workers))
        for link in self._links.values():
            link.close()
        for worker in self.workers:
            print(f"--- {worker.log_file.name}\n{worker.log[-20_000:]}")
        faults = [fault for worker in self.workers for fault in worker.faults()]
        assert not faults, faults  # Outside pytest, as in `scripts/chaos`, only the message is shown.
        self.events.check()

    async def _remove_queues(self):
        queues = [*map(self.names.queue, topology.LANES), self.names.dead, f"log.{self.names.namespace}"]
        queues += [
            f"{self.names.namespace}.journal",
            *map(self.names.submit_queue, self.settings.get("tenants", ())),
        ]
        with suppress(*FAULTS):
            async with asyncio.timeout(10):
                for queue in queues:
                    await self.channel.queue_delete(queue)
