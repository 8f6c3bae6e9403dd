"""The HTTP API beside AMQP: the rate of submits, and what open event streams cost a burst."""

import asyncio
import resource
import time
from contextlib import AsyncExitStack

import aiohttp

from benchmarks.harness import harness, submit
from broker.config import token_hash
from sandbox import ports

JOBS = 10_000
BATCH = 500
STREAMS = 1000
TAIL = 1024
TOKEN = "benchmark"


async def over_amqp(bench, _session, requests):
    await bench.publish(requests)


async def over_http(_bench, session, requests):
    batches = (requests[start : start + BATCH] for start in range(0, len(requests), BATCH))

    async def sender():
        for batch in batches:
            async with session.post("/v1/jobs", json={"jobs": batch}) as response:
                await response.read()

    await asyncio.gather(sender(), sender())


async def drain(response, last_job):
    """Read until the stream has had its last job. To spare the CPU, only each piece's end is searched."""
    tail = b""
    async for piece in response.content.iter_any():
        if last_job in (tail := (tail + piece[-TAIL:])[-TAIL:]):
            return
    raise AssertionError("a stream was closed before its last event")


async def rate(box, send, streams=()):
    """Jobs a second, from the first request to the last `accepted` event, while their site is down."""
    down, address = box.slurm.cluster_config() | {"port": ports.reserve()}, f"127.0.0.1:{ports.reserve()}"
    async with harness(box, down, worker=False) as bench, AsyncExitStack() as stack:
        bench.settings |= {"api_listen": address, "token_hashes": [token_hash(TOKEN)]}
        await bench.start_worker()
        session = aiohttp.ClientSession(
            f"http://{address}",
            headers={"Authorization": f"Bearer {TOKEN}"},
            connector=aiohttp.TCPConnector(limit=0),
            raise_for_status=True,
        )
        await stack.enter_async_context(session)
        opened = await asyncio.gather(*(session.get(f"/v1/events?{query}") for query in streams))
        for response in opened:
            stack.callback(response.close)
        last_jobs = (f'"{query.removeprefix("job_ids=") or "last"}"'.encode() for query in streams)
        readers = asyncio.gather(*map(drain, opened, last_jobs))
        requests = [submit(f"j{number}") for number in range(JOBS)]
        done, began = bench.when("accepted", JOBS), time.time()
        await send(bench, session, requests)
        seconds = await done - began
        await bench.publish([submit("last")])
        await asyncio.wait_for(readers, 60)
        return JOBS / seconds


async def measure(box, options):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    of_one_job = [f"job_ids=j{number * JOBS // STREAMS}" for number in range(STREAMS)]
    cases = {
        "AMQP": (over_amqp,),
        "HTTP batches": (over_http,),
        "AMQP, 1,000 streams of one job each": (over_amqp, of_one_job),
        "AMQP, 1,000 streams of every event": (over_amqp, [""] * STREAMS),
    }
    figures = {name: [] for name in cases}
    for _ in range(options.rounds):
        for name, case in cases.items():
            figures[name].append(await rate(box, *case))
    return figures
