"""The behaviour of a job, written once for every scheduler. See `--cluster-config`."""

import tomllib

import pytest

from tests.support import Rig
from tests.support.servers import conformance_sites


def _own_clusters(config):
    path = config.getoption("--cluster-config")
    return tomllib.loads(path.read_text("utf-8-sig"))["clusters"] if path else {}


def pytest_generate_tests(metafunc):
    if "site" in metafunc.fixturenames:
        names = list(_own_clusters(metafunc.config)) or conformance_sites()
        metafunc.parametrize("site", names, indirect=True, scope="module")


@pytest.fixture(scope="module")
async def site(request, servers, tmp_path_factory):
    """A rig with one cluster, whose `scheduler` it also has, and a `store` directory named "local"."""
    name = request.param
    table = _own_clusters(request.config).get(name) or servers.table(name)
    store = tmp_path_factory.mktemp("store")
    async with Rig(servers, {name: table}, stores={"local": {"url": store.as_uri()}}) as rig:
        rig.store = store
        rig.scheduler = table["scheduler"].lower()
        yield rig
        unfinished = await rig.client.list(
            states=["accepted", "waiting", "queued", "held", "running", "suspended"]
        )
        for job in unfinished:
            await rig.client.cancel(job.job_id)
        await rig.client.wait_many([job.job_id for job in unfinished], timeout=60)
