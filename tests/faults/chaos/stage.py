"""Three workers on private servers, each worker with links of its own to all of them."""

import asyncio
from contextlib import asynccontextmanager, suppress

from broker.amqp.connection import FAULTS
from tests.faults.chaos.workload import CLUSTERS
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
    """Where one worker after another runs."""

    def __init__(self, stage):
        self._stage = stage
        box, servers = stage.box, stage.servers
        ports = {"rabbitmq": box.rabbitmq.port, "postgres": box.postgres.port}
        ports |= {name: servers.cluster(name).sshd.port for name in CLUSTERS}
        self.wires = {name: Wire(port).start() for name, port in ports.items()}

    async def fill(self):
        settings, wires = self._stage.settings, self.wires
        self.worker = self._stage.spawn_worker(
            amqp_url=wires["rabbitmq"].through(settings["amqp_url"]),
            database_url=wires["postgres"].through(settings["database_url"]),
            clusters={
                name: table | {"port": wires[name].port} for name, table in settings["clusters"].items()
            },
        )
        await self.worker.started(timeout=300)

    def holds(self, lease):
        log = self.worker.entries()
        news = [e["event"] for e in log if e["event"].startswith("lease ") and e.get("site") == lease]
        return news[-1:] == ["lease taken"]


class Stage(Rig):
    def __init__(self, box):
        self.box, self.servers = box, Servers(box, "chaos")
        tables = {name: self.servers.table(name, **SETTINGS) for name in CLUSTERS}
        super().__init__(self.servers, tables, database="postgres", workers=0, arrival_window=86400)

    async def _subscribe(self, queue):
        """With acknowledgements, or a restart of RabbitMQ would lose what is on its way here."""

        async def deliver(message):
            await self.events.deliver(message)
            with suppress(*FAULTS):
                await message.ack()

        await queue.consume(deliver)

    @asynccontextmanager
    async def seated(self):
        self.seats = [Seat(self) for _ in range(3)]
        try:
            await asyncio.gather(*(seat.fill() for seat in self.seats))
            yield
        finally:
            for seat in self.seats:
                for wire in seat.wires.values():
                    wire.stop()
