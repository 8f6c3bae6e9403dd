"""Cases in which one tenant sends costly requests."""

import secrets
import time
from contextlib import suppress

from more_itertools import chunked

from benchmarks.scale.stage import pending, two_tenants
from broker import Refusal
from broker.messages.records import Usage
from tests.integration.database import rows


async def _placed_or_refused(box, script):
    """The job names no cluster, so the planner reads its directives."""

    async def work():
        with suppress(Refusal):
            await r.noisy.submit("odd", {"script": script})
            while (status := await r.noisy.get("odd")).state == "accepted":
                await r.quiet_job()
            return {"the job": status.state}
        return {"the job": "refused"}

    async with two_tenants(box) as r:
        return await r.during(work())


async def long_number(box, fraction):
    """A job asks for a number of GPUs with 400 digits."""
    return await _placed_or_refused(box, f"#!/bin/sh\n#SBATCH --gres=gpu:{'9' * int(400 * fraction)}\ntrue")


async def repeated_directive(box, fraction):
    """A script of 120 KB repeats the directive for an array of 99,999."""
    lines = "#SBATCH --array=0-99997,99999\n" * int(4000 * fraction)
    return await _placed_or_refused(box, pending(f"{lines}true")["script"])


async def explain_flood(box, fraction):
    """400 `explain` requests each have a script of 4 MiB."""
    number = int(400 * fraction)
    scripts = (f"echo {secrets.token_hex(4)} ".ljust(4 * 1024**2 - 10, "x") for _ in range(number))
    requests = ({"type": "explain", "job": {"script": script}} for script in scripts)
    async with two_tenants(box) as r:
        return await r.during(r.flood(requests, number, in_flight=1))


async def usage_flood(box, fraction):
    """400 `usage` requests go over 500,000 jobs. They group by a label, so stored totals do not help."""

    def add(db, numbers):
        used = Usage(elapsed_seconds=60, allocated_cpus=1)
        ended = [rows.job(f"j{one}", time.time(), used, labels={"group": f"g{one % 10}"}) for one in numbers]
        rows.end(db, rows.add(db, ended, announced=False), time.time())
        db.exec_driver_sql("DELETE FROM events WHERE tenant = 'a'")
        db.exec_driver_sql("DELETE FROM endings")
        db.exec_driver_sql("UPDATE jobs SET phase = 'done' WHERE site = 'alpha' AND phase = 'closing'")

    async with two_tenants(box) as r:
        async with r.stopped() as database:
            for some in chunked(range(int(500_000 * fraction)), 10_000):
                await database.write(add, some)
        await r.quiet_job()
        return await r.during(r.flood([{"type": "usage", "group_by": ["label:group"]}] * 400, 400))
