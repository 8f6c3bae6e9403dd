"""A rig with a noisy tenant and a quiet one."""

import time
from contextlib import asynccontextmanager

import aiohttp

from broker import Client
from sandbox import ports
from tests.support import Rig, until

# It gives the events `accepted` and `waiting`, and never reaches the scheduler.
IDLE_JOB = {"script": "true", "cluster": "slurm", "after": [{"job_id": "never-submitted"}]}


@asynccontextmanager
async def two_tenants(servers, table=None, **settings):
    clusters = {"slurm": servers.table("slurm", tenants_trust_each_other=True, **table or {})}
    tenants = {name: {"amqp_users": ["sandbox"], "clusters": ["slurm"]} for name in ("noisy", "quiet")}
    listen = f"{ports.HOST}:{ports.reserve()}"
    async with (
        Rig(servers, clusters, tenants=tenants, http_listen=listen, **settings) as r,
        Client(r.amqp_url, "noisy", r.names.namespace, timeout=120) as r.noisy,
        Client(r.amqp_url, "quiet", r.names.namespace) as r.quiet,
    ):
        yield r


async def quiet_tenant_is_served(r):
    """Submit, hear of the job and ask for it."""
    job_id, began = f"q{time.time_ns()}", time.monotonic()
    await r.quiet.submit(job_id, IDLE_JOB)
    await r.events.reaches(job_id, "waiting", tenant="quiet")
    assert (await r.quiet.get(job_id)).state == "waiting"
    print(f"the quiet tenant was served in {time.monotonic() - began:.3f} s")


async def ready(r):
    """Wait until the worker consumes all its queues."""

    async def check():
        async with aiohttp.request("GET", f"http://{r.settings['http_listen']}/readyz") as response:
            return response.status == 200

    await until(check, "the worker to be ready")


async def metric(r, name):
    async with aiohttp.request("GET", f"http://{r.settings['http_listen']}/metrics") as response:
        lines = (await response.text()).splitlines()
    return next((float(line.split()[-1]) for line in lines if line.startswith(f"hpc_broker_{name} ")), 0)
