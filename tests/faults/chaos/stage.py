"""Three workers on private servers, each worker with links of its own to all of them."""

import asyncio
import json
import re
from contextlib import asynccontextmanager, suppress
from itertools import chain
from types import SimpleNamespace

from broker import Client
from broker.amqp import connection
from sandbox import ports
from tests.faults.chaos.allocations import POOLS
from tests.faults.chaos.workload import CLUSTERS, TIMEOUT
from tests.faults.wires import Wire
from tests.support import Rig, Servers

SUBMIT_TIMEOUT = 8
SETTINGS = {
    "submit_timeout": SUBMIT_TIMEOUT,
    "query_timeout": 30,
    "grace_period": 30,
    "queries_per_minute": 60,
}


class Seat:
    """Where one worker after another runs. `wires` has a list for each server, with a wire to each node."""

    def __init__(self, stage):
        self._stage = stage
        nodes = {"rabbitmq": stage.backends.rabbitmq_nodes, "postgres": stage.backends.postgres_nodes}
        nodes |= {name: [stage.servers.cluster(name).sshd] for name in CLUSTERS}
        self.wires = {name: [Wire(node.port).start() for node in nodes[name]] for name in nodes}

    async def fill(self):
        settings, wires = self._stage.settings, self.wires
        hosts = ",".join(f"{ports.HOST}:{wire.port}" for wire in wires["postgres"])
        self.worker = self._stage.spawn_worker(
            amqp_url=[wire.through(settings["amqp_url"]) for wire in wires["rabbitmq"]],
            database_url=re.sub("@[^/]*", f"@{hosts}", settings["database_url"]),
            clusters={
                name: table | {"port": wires[name][0].port} for name, table in settings["clusters"].items()
            },
        )
        await self.worker.started(timeout=TIMEOUT)

    def holds(self, lease):
        lines = self.worker.log.splitlines(keepends=True)
        log = [json.loads(line) for line in lines if '"lease ' in line and line.endswith("}\n")]
        news = [e["event"] for e in log if e["event"].startswith("lease ") and e.get("site") == lease]
        return news[-1:] == ["lease taken"]


class Stage(Rig):
    def __init__(self, box, backends):
        self.backends, self.servers = backends, Servers(box, "chaos")
        self.amqp_urls = ",".join(node.url for node in backends.rabbitmq_nodes)
        super().__init__(
            self.servers,
            {name: self.servers.table(name, **SETTINGS, pools=POOLS[name]) for name in CLUSTERS},
            database=backends.primary.create_database(),
            direct_url=backends.rabbitmq_nodes[0].url,
            workers=0,
            arrival_window=86400,
        )

    async def _subscribe(self, name):
        """The queue outlives any one node. It has one consumer at a time, which keeps events in order."""
        self._queue = name
        arguments = {"x-queue-type": "quorum", "x-single-active-consumer": True, "x-delivery-limit": 100_000}
        queue = await self.channel.declare_queue(name, durable=True, arguments=arguments)
        await queue.bind(self.names.events, "#")

    async def _listen(self):
        """With acknowledgements, or a restart of RabbitMQ would lose what is on its way here."""

        async def deliver(message):
            await self.events.deliver(SimpleNamespace(body=message.body, headers=message.headers))
            with suppress(*connection.FAULTS):
                await message.ack()

        while True:
            with suppress(*connection.FAULTS):
                async with connection.connect(self.amqp_urls, "subscriber") as amqp:
                    channel = await amqp.channel()
                    await channel.set_qos(500)
                    await (await channel.get_queue(self._queue, ensure=False)).consume(deliver)
                    await connection.fail_on_close(await channel.get_underlay_channel())
            await asyncio.sleep(0.5)

    async def dead_letters(self):
        async with connection.connect(self.amqp_urls, "audit") as amqp:
            queue = await (await amqp.channel()).declare_queue(self.names.dead, passive=True)
            return queue.declaration_result.message_count

    @asynccontextmanager
    async def seated(self):
        self.seats = [Seat(self) for _ in range(3)]
        listening = asyncio.create_task(self._listen())
        try:
            await asyncio.gather(*(seat.fill() for seat in self.seats))
            async with Client(self.amqp_urls, namespace=self.names.namespace) as self.client:
                yield
        finally:
            listening.cancel()
            for seat in self.seats:
                for wire in chain.from_iterable(seat.wires.values()):
                    wire.stop()
