"""A bare aio-pika consumer: for each request, publish a persistent event, await its confirm, acknowledge."""

import asyncio
import os
import sys

import aio_pika
import uvloop


async def main(namespace):
    url = os.environ["AMQP_URL"]
    inbound, outbound = (
        await (await aio_pika.connect(url)).channel(),
        await (await aio_pika.connect(url)).channel(),
    )
    events = await outbound.get_exchange(f"{namespace}.events")

    async def handle(message):
        await events.publish(aio_pika.Message(message.body, delivery_mode=2), "default.job.accepted.c0.j")
        await message.ack()

    await inbound.set_qos(prefetch_count=400)
    await (await inbound.get_queue(f"{namespace}.submit")).consume(handle)
    await asyncio.Future()


uvloop.run(main(sys.argv[1]))
