import secrets

import pytest

from broker import Client
from sandbox.relay import Relay
from tests.support import Rig


@pytest.fixture(scope="module")
async def site(servers):
    async with Rig(servers, "slurm") as rig:
        yield rig


@pytest.fixture
def tag():
    """Sets one test's jobs apart, as a label and in their ids."""
    return f"t{secrets.token_hex(4)}"


@pytest.fixture
def parked(tag):
    """A job that waits in the broker until it is cancelled, and so costs the scheduler nothing."""
    return {"script": "true", "cluster": "slurm", "after": [{"job_id": "absent"}], "labels": {"test": tag}}


@pytest.fixture
def relay(box):
    with Relay(box.rabbitmq.port) as relay:
        yield relay


@pytest.fixture
async def remote(site, relay):
    """A client behind the relay."""
    async with Client(relay.through(site.amqp_url), namespace=site.names.namespace) as client:
        yield client
