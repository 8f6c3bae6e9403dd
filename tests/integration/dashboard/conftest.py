"""A worker with two tenants, a working cluster and one that is down, some jobs of each kind, and Chromium."""

from contextlib import asynccontextmanager

import pytest

from broker import Client
from broker.config import token_hash
from sandbox import ports
from tests.support import Rig
from tests.support.browser import CHROMIUM, chromium, tab


class Site:
    """A caller's token is its name here."""

    MARKUP = "<img src=x onerror=alert(1)><b>&amp;"

    def __init__(self, rig, browser):
        self.rig, self.browser, self.url = rig, browser, f"http://{rig.settings['api_listen']}"

    @asynccontextmanager
    async def open(self, route="", token="physics", **options):
        async with tab(self.browser, self.url, **options) as page:
            await page.goto(f"/#/{route}{'&' if '?' in route else '?'}token={token}")
            await page.get_by_role("navigation").wait_for()
            yield page

    def client(self, token="physics"):
        return Client(url=self.url, token=token)

    async def submit(self, job_id, script="true", tenant="physics", **fields):
        async with self.client(tenant) as client:
            await client.submit(job_id, {"script": script, "cluster": "alpha", **fields})

    async def park(self, job_ids, tenant="physics", **fields):
        """These wait in the broker until they are cancelled, and so cost the scheduler nothing."""
        for job_id in job_ids:
            await self.submit(job_id, tenant=tenant, after=[{"job_id": "absent"}], **fields)


async def _submit_samples(site):
    markup = site.MARKUP
    await site.submit(
        "done",
        'printf "\\033[31m%s\\033[0m\\n10%%\\r100%%\\n" "$1"; mkdir out; echo 42 >"out/$1 #?.html"; sleep 1',
        name=markup,
        args=[markup],
        env={"SECRET": "hunter2"},
        labels={"note": markup, "long": "x" * 500},
        outputs=[{"glob": "out/*", "store": "results"}],
        resources={"walltime": "5m"},
    )
    retry = {"max": 1, "exit_codes": [3]}
    await site.submit(
        "broken", "echo . >>runs; echo run $(wc -l <runs); echo a hole >&2; exit 3", retry=retry
    )
    await site.submit("array", "echo task $HPC_ARRAY_INDEX; [ $HPC_ARRAY_INDEX != 1 ]", array={"end": 2})
    await site.submit("child", after=[{"job_id": "done"}, {"job_id": "absent", "on": "ended"}])
    await site.park(["theirs"], "biology")


@pytest.fixture(scope="package")
async def site(servers, tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("there is no Chromium; ./scripts/setup installs it on Debian")
    shared = {"clusters": ["alpha", "beta"], "stores": ["results"]}
    physics = {"token_hashes": [token_hash("physics")], "read_only_token_hashes": [token_hash("viewer")]}
    settings = {
        "api_listen": f"127.0.0.1:{ports.reserve()}",
        "arrival_window": 3600,
        "stores": {"results": {"url": f"{tmp_path_factory.mktemp('store')}/{{tenant}}"}},
        "tenants": {
            "physics": shared | physics,
            "biology": shared | {"token_hashes": [token_hash("biology")], "budget": {"core_hours": 1}},
            "idle": {"token_hashes": [token_hash("idle")]},
        },
        "operators": {"token_hashes": [token_hash("operator")]},
    }
    alpha = servers.table("slurm", tenants_trust_each_other=True)
    clusters = {
        "alpha": alpha | {"pools": {"small": {"cpus": 2, "walltime": "1h"}}},
        "beta": alpha | {"port": ports.reserve()},
    }
    async with Rig(servers, clusters, **settings) as rig, chromium() as browser:
        await _submit_samples(site := Site(rig, browser))
        yield site
