"""Every request through every interface, on a small and a large input.

The dashboard calls the HTTP API, so its requests cost what that column shows.
"""

import asyncio
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from itertools import count
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

from benchmarks.harness import SCRIPT, clear, harness, submit
from broker import BlockingClient, Client
from broker.config import token_hash
from sandbox import ports
from tests.support import until

TOKEN = "benchmark"
MANY = 2000
LARGE_LOG = 5_000_000
OUTPUTS = 500
WRITER = "head -c {bytes} /dev/zero | tr '\\0' x; mkdir out; seq {files} | split -l1 - out/"
# The second cluster is down, so that its jobs cost the scheduler nothing.
WAITING = {"cluster": "c1", "script": SCRIPT}


class Case(NamedTuple):
    """`call` takes a client, and `command` has the same request's words. Both may use the sample's name."""

    call: Callable
    command: str
    jobs: int = 0  # So many jobs are submitted beforehand, with the sample's name as their label `of`.
    cancelled: bool = False


def named(name, jobs):
    return [f"{name}-{number}" for number in range(jobs)]


def cases():
    large = named("large", MANY)
    return {
        "submit": Case(lambda c, name: c.submit(name, WAITING), "submit --cluster c1 --wrap true"),
        "submit, 2,000": Case(
            lambda c, name: c.submit_many(dict.fromkeys(named(name, MANY), WAITING)), "submit {name}.jsonl"
        ),
        "get": Case(lambda c, _: c.get("small"), "status small"),
        "list, 10": Case(lambda c, _: c.list(limit=10), "list --limit 10"),
        "list, 2,000": Case(lambda c, _: c.list(labels={"of": "large"}), "list --all --label of=large"),
        "wait": Case(lambda c, _: c.wait("small"), "wait small"),
        "wait, 2,000": Case(lambda c, _: c.wait_many(large), "wait --label of=large"),
        "history": Case(lambda c, _: c.history("small"), "history small"),
        "results": Case(lambda c, _: c.results("small"), "results small"),
        "logs": Case(lambda c, _: c.logs("small"), "logs small"),
        "logs, 5 MB": Case(whole_log, "logs wordy"),
        "fetch": Case(lambda c, name: c.fetch("small", name), "fetch small --to {name}"),
        "fetch, 500 files": Case(lambda c, name: c.fetch("wordy", name), "fetch wordy --to {name}"),
        "usage": Case(lambda c, _: c.usage(["cluster"]), "usage --by cluster"),
        "usage, by label": Case(lambda c, _: c.usage(["label:of"]), "usage --by label:of"),
        "clusters": Case(lambda c, _: c.clusters(), "clusters"),
        "nodes": Case(lambda c, _: c.nodes("c0"), "nodes c0"),
        "explain": Case(lambda c, _: c.explain({"script": SCRIPT}), "explain --cpus 1"),
        "hold": Case(lambda c, name: c.hold(f"{name}-0"), "hold --no-wait {name}-0", 1),
        "release": Case(lambda c, name: c.release(f"{name}-0"), "release --no-wait {name}-0", 1),
        "update": Case(
            lambda c, name: c.update(f"{name}-0", {"resources": {"walltime": "1h"}}),
            "update --no-wait --walltime 1h {name}-0",
            1,
        ),
        "signal": Case(lambda c, _: c.signal("running", "USR1"), "signal running USR1"),
        "cancel": Case(lambda c, name: c.cancel(f"{name}-0"), "cancel {name}-0", 1),
        "cancel, 2,000": Case(
            lambda c, name: c.cancel_labelled({"of": name}), "cancel --label of={name}", MANY
        ),
        "rerun": Case(lambda c, name: c.rerun(f"{name}-0"), "rerun {name}-0", 1, cancelled=True),
    }


def whole_log(client, _name):
    async def read():
        return [piece async for piece in client.follow("wordy")]

    return read() if isinstance(client, Client) else list(client.follow("wordy"))


async def prepare(client, name, jobs, cancelled):
    await client.submit_many(dict.fromkeys(named(name, jobs), WAITING | {"labels": {"of": name}}))
    if cancelled:
        await client.cancel_labelled({"of": name})
        await client.wait_many(named(name, jobs))


async def fill(bench, client):
    """Make the jobs that queries ask about."""
    outputs = [{"glob": "out/", "store": "local"}]
    running = bench.when("running", job_id="running")
    await bench.publish(
        [
            submit("small", script=WRITER.format(bytes=100, files=1), outputs=outputs),
            submit("wordy", script=WRITER.format(bytes=LARGE_LOG, files=OUTPUTS), outputs=outputs),
            submit("running", script="trap '' USR1; sleep 3600"),
        ]
    )
    await prepare(client, "large", MANY, cancelled=True)
    await running
    assert all(job.state == "completed" for job in await client.wait_many(["small", "wordy"]))


async def run_command(directory, words):
    """An installed package has its bytecode, so the command may write its own."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    argv = [sys.executable, "-m", "broker.cli", *words.split()]
    process = await asyncio.create_subprocess_exec(
        *argv, cwd=directory, env=env, stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE
    )
    _, errors = await process.communicate()
    # `wait` gives 1 for jobs that did not complete.
    assert process.returncode in ((0, 1) if words.startswith("wait") else (0,)), (words, errors)


async def milliseconds(work):
    began = time.perf_counter()
    await work()
    return 1000 * (time.perf_counter() - began)


async def sample(bench, amqp, http, blocking, rounds):
    ways = {
        "Client": lambda case, name: case.call(amqp, name),
        "BlockingClient": lambda case, name: asyncio.to_thread(case.call, blocking, name),
        "HTTP": lambda case, name: case.call(http, name),
        "command": lambda case, name: run_command(bench.dir, case.command.format(name=name)),
    }
    figures, numbers = defaultdict(list), count()
    for words in ("--help", "completion bash"):
        await run_command(bench.dir, words)
        work = partial(run_command, bench.dir, words)
        figures[f"{words}: command"] = [await milliseconds(work) for _ in range(rounds)]
    for label, case in cases().items():
        for way, send in [*ways.items()] * rounds:
            name = f"s{next(numbers)}"
            await prepare(amqp, name, case.jobs, case.cancelled)
            if ".jsonl" in case.command:
                lines = (json.dumps({"job_id": one, "job": WAITING}) for one in named(name, MANY))
                (bench.dir / f"{name}.jsonl").write_text("\n".join(lines))
            figures[f"{label}: {way}"].append(await milliseconds(partial(send, case, name)))
            await until(partial(not_busy, bench), "the worker to catch up", 600, 0.1)
    return figures


async def not_busy(bench):
    before = bench.worker.cpu_seconds()
    await asyncio.sleep(0.1)
    return bench.worker.cpu_seconds() - before < 0.02


async def measure(box, options):
    table, address = box.slurm.cluster_config(), f"127.0.0.1:{ports.reserve()}"
    async with harness(box, table, table | {"port": ports.reserve()}, worker=False) as bench:
        (store := bench.dir / "store").mkdir()
        bench.settings |= {"api_listen": address, "token_hashes": [token_hash(TOKEN)]}
        bench.settings["stores"] = {"local": {"url": store.as_uri()}}
        await bench.start_worker()
        where = {"amqp_url": box.rabbitmq.url, "namespace": bench.settings["namespace"]}
        async with Client(**where) as amqp, Client(url=f"http://{address}", token=TOKEN) as http:
            await fill(bench, amqp)
            with BlockingClient(**where) as blocking, chdir(bench.dir):
                figures = await sample(bench, amqp, http, blocking, options.rounds)
    await clear(box.slurm)
    return figures
