"""The behaviour of a job, written once for every scheduler. See `--cluster-config`."""

import tomllib
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import Rig
from tests.support.servers import conformance_sites

# A site called `slurm+small` runs every job in that pool of that cluster.
POOL = {"cpus": 8, "memory": "8G", "walltime": "1h", "max_allocations": 3, "job_walltime": "10m"}
# No allocation of this pool ever starts.
STALLED = {"cpus": 1, "walltime": "1h", "queue": "nowhere"}
POOLED_SITES = ["slurm+small", pytest.param("sge+small", marks=pytest.mark.extended)]


class Site(Rig):
    pool = None

    @property
    def later(self):
        """The fields of a job that stays queued."""
        return {"pool": "stalled"} if self.pool else {"start_at": datetime.now(UTC) + timedelta(days=1)}

    async def submit(self, script="true", job_id=None, **job):
        return await super().submit(script, job_id, **({"pool": self.pool} if self.pool else {}) | job)


def _own_clusters(config):
    path = config.getoption("--cluster-config")
    return tomllib.loads(path.read_text("utf-8-sig"))["clusters"] if path else {}


def pytest_generate_tests(metafunc):
    if "site" in metafunc.fixturenames:
        own = _own_clusters(metafunc.config)
        pooled = [f"{name}+{pool}" for name, table in own.items() for pool in table.get("pools", ())]
        names = [*own, *pooled] or [*conformance_sites(), *POOLED_SITES]
        metafunc.parametrize("site", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
async def site(request, servers, tmp_path_factory):
    """A rig with one cluster, whose `scheduler` it also has, and a `store` directory named "local"."""
    name, _, pool = request.param.partition("+")
    table = _own_clusters(request.config).get(name)
    if table is None:
        # Idle allocations outlast these tests, so they belong to a login whose queue no other test counts.
        account = servers.account(name, "-pooled" if pool else "")
        table = servers.table(name, account, pools={pool: POOL | {"idle_timeout": 10}})
    table = table | {"pools": {pool: table["pools"][pool], "stalled": STALLED} if pool else {}}
    store = tmp_path_factory.mktemp("store")
    async with Site(servers, {name: table}, stores={"local": {"url": store.as_uri()}}) as rig:
        rig.store, rig.pool = store, pool or None
        rig.scheduler = table["scheduler"].lower()
        yield rig
        unfinished = await rig.client.list(
            states=["accepted", "waiting", "queued", "held", "running", "suspended"]
        )
        for job in unfinished:
            await rig.client.cancel(job.job_id)
        await rig.client.wait_many([job.job_id for job in unfinished], timeout=60)
