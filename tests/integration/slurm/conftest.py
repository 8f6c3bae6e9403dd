import pytest

from tests.support import Rig


@pytest.fixture(scope="module")
def account(servers):
    return servers.account("slurm")


@pytest.fixture(scope="module")
async def site(servers, account):
    """One rig for a file's tests. Their jobs may be left waiting."""
    async with Rig(
        servers, {"slurm": servers.table("slurm", account, poll_interval=1, grace_period=2)}
    ) as rig:
        yield rig
        left = [job.native_id for job in await rig.client.list(limit=500) if job.native_id]
        account.run(f"scancel {' '.join(left)}")
