"""Exchanges with a Slurm that keeps no accounting."""

import pytest

from broker.config import Cluster
from broker.executors.interface import AccountingQuery
from broker.executors.slurm.inventory.reader import SlurmInventoryReader
from tests.unit.executors.recorder import TAG


@pytest.fixture(scope="module")
def cluster_options():
    return {"accounting": False, "nodes": 1}


async def test_a_site_without_accounting_is_asked_once(site):
    sought = [AccountingQuery(TAG, "1", 0)]
    assert await site.executor.history(site.run, sought) == []
    assert await site.executor.usage(site.run, sought) is None
    assert len(site.outputs) == 1


async def test_a_site_without_accounting_is_listed(site):
    inventory = await SlurmInventoryReader(Cluster(scheduler="slurm", host="login")).listing(
        site.run, thorough=True
    )
    assert [(node.name, node.state) for node in inventory.nodes] == [("n1", "free")]
