"""A worker's memory does not grow with what waits in RabbitMQ."""

import os

from sandbox import ports
from tests.support import until


async def test_a_backlog_of_large_requests_is_taken_in_bit_by_bit(rig, servers):
    r = await rig({"down": servers.table("slurm", port=ports.reserve())}, workers=0)
    job = {"cluster": "down", "script": "true\n" + "x" * 2_000_000}
    for number in range(150):
        await r.publish("default.submit", {"type": "submit", "job_id": f"j{number}", "job": job})
    await r.start_worker(os.environ)  # A forked worker would share memory with its parent.
    await until(lambda: len(r.events.matching(state="accepted")) == 150, "every job", 180)
    assert r.worker.megabytes("VmHWM") < 300
