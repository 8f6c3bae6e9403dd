"""Saves each of a tenant's events in a folder, once. RabbitMQ keeps those that come while it is away.

    python subscriber.py FOLDER [--name NAME]

Copies that run under one name share its queue.
RabbitMQ's address comes from HPC_BROKER_AMQP_URL or broker.toml.
"""

import argparse
import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path
from urllib.parse import quote

import aio_pika

from broker import config


def save(path: Path, body: bytes) -> None:
    """The file appears whole or not at all."""
    draft = path.with_suffix(".part")
    with draft.open("wb") as file:
        file.write(body)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


async def main() -> None:
    settings = config.load()
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--name", default="archive")
    parser.add_argument("--tenant", default="default")
    parser.add_argument("--namespace", default=settings.namespace)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    # The setting may list several nodes, and aio-pika takes one.
    async with await aio_pika.connect_robust(config.amqp_nodes(settings.amqp_url)[0]) as connection:
        channel = await connection.channel()
        await channel.set_qos(prefetch_count=100)
        queue = await channel.declare_queue(
            f"{args.namespace}.{args.tenant}.{args.name}",
            durable=True,
            # By default RabbitMQ 4 discards a message after 20 redeliveries, and each crash here is one.
            arguments={"x-queue-type": "quorum", "x-delivery-limit": 100_000},
        )
        await queue.bind(f"{args.namespace}.events", f"{args.tenant}.#")
        print(f"listening on {queue.name}", file=sys.stderr)

        async with queue.iterator() as messages:
            async for message in messages:
                # An event can come more than once, and `ce-id` is the same each time.
                path = args.folder / f"{quote(str(message.headers['ce-id']), safe='')}.json"
                if not path.exists():
                    save(path, message.body)
                    event = json.loads(message.body)
                    print(*(event[key] for key in ("type", "job_id", "state") if key in event), flush=True)
                # Only now, so that a crash loses nothing. If the connection has gone, the event comes again.
                with contextlib.suppress(aio_pika.exceptions.ChannelInvalidStateError):
                    await message.ack()


with contextlib.suppress(KeyboardInterrupt):
    asyncio.run(main())
