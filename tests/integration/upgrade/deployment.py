"""A namespace and a database, on which the release or today's code can run.

Today's code is used only as its users can use it: by its command, by AMQP and by `from broker import`.
Nothing here declares the broker's queues, so they have the arguments that the first worker gives them.
"""

import asyncio
import json
import os
import secrets
import sqlite3
import sys
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

import aio_pika
import asyncpg

from tests.support import EventLog, Worker, revisions, until
from tests.support.rig import toml

TODAY = (str(Path(sys.executable).with_name("hpc-broker")),)


class Deployment:
    def __init__(self, servers, folder, database, **settings):
        self.dir, self.namespace = folder, f"u{secrets.token_hex(5)}"
        url = servers.new_postgres_url() if database == "postgres" else f"sqlite:///{folder}/broker.db"
        self.settings = {"amqp_url": servers.amqp_url, "database_url": url, "namespace": self.namespace}
        self.settings |= settings
        self.config_file = self._write("broker.toml")
        self.events, self.workers = EventLog(), []
        self.queues = [
            f"{self.namespace}.{name}" for name in ("submit", "control", "query", "explain", "dead")
        ]
        self._stack = AsyncExitStack()

    def _write(self, name, **changes):
        lines = (f"{key} = {toml(value)}\n" for key, value in (self.settings | changes).items())
        (self.dir / name).write_text("".join(lines))
        return self.dir / name

    async def __aenter__(self):
        self._connection = await aio_pika.connect(self.settings["amqp_url"])
        self._stack.push_async_callback(self._connection.close)
        self._channel = await self._connection.channel()
        events = await self._channel.declare_exchange(f"{self.namespace}.events", "topic", durable=True)
        queue = await self._channel.declare_queue(exclusive=True)
        await queue.bind(events, "#")
        await queue.consume(self.events.deliver, no_ack=True)
        return self

    async def __aexit__(self, *_):
        async with self._stack:
            for worker in self.workers:
                await worker.kill()
                print(f"--- {worker.log_file}\n{worker.log[-20_000:]}")
            for queue in self.queues:
                await self._channel.queue_delete(queue)

    async def start(self, release=None, **changes):
        """A worker of the release in that folder, or of today's code."""
        program = revisions.program(release) if release else TODAY
        name = f"worker-{len(self.workers)}"
        worker = Worker(self._write(f"{name}.toml", **changes), self.dir / f"{name}.log", program=program)
        self.workers.append(worker)
        await worker.started()
        await until(self._takes_requests, "the worker to take requests")
        return worker

    async def _takes_requests(self):
        with suppress(aio_pika.exceptions.ChannelNotFoundEntity):
            async with self._connection.channel() as channel:
                queue = await channel.declare_queue(f"{self.namespace}.submit", passive=True)
                return queue.declaration_result.consumer_count

    @property
    def env(self):
        return os.environ | {
            "HPC_BROKER_CONFIG": str(self.config_file),
            "HPC_BROKER_AMQP_URL": self.settings["amqp_url"],
        }

    async def run(self, *argv):
        """The exit status and the output of a program that finds these settings in its environment."""
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(*argv, env=self.env, cwd=self.dir, stdout=pipe)
        try:
            out, _ = await asyncio.wait_for(child.communicate(), 120)
        finally:
            if child.returncode is None:
                child.kill()
        return child.returncode, out.decode()

    async def publish(self, kind, body):
        exchange = await self._channel.get_exchange(f"{self.namespace}.requests", ensure=False)
        await exchange.publish(aio_pika.Message(body, delivery_mode=2), f"default.{kind}")

    async def request(self, kind, job_id, **fields):
        await self.publish(kind, json.dumps({"type": kind, "job_id": job_id, **fields}).encode())

    async def wait_for_messages(self, queue, count):
        """There may be more: RabbitMQ takes back what a killed worker had stored but not acknowledged."""

        async def counted():
            found = await self._channel.declare_queue(f"{self.namespace}.{queue}", passive=True)
            return found.declaration_result.message_count >= count

        await until(counted, f"{count} messages in {queue}")

    async def sql(self, statement):
        """Only for the release's schema, which can no longer change."""
        if self.settings["database_url"].startswith("sqlite"):

            def run():
                with closing(sqlite3.connect(self.dir / "broker.db", timeout=30)) as db, db:
                    return db.execute(statement).fetchall()

            return await asyncio.to_thread(run)
        if not hasattr(self, "_database"):
            self._database = await asyncpg.connect(self.settings["database_url"])
            self._stack.push_async_callback(self._database.close)
        return [tuple(row) for row in await self._database.fetch(statement)]
