"""Logins on one cluster share a listing of its nodes, unless they may see different ones."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from broker.services.site import inventory_refresh
from broker.services.site.shared_listings import SharedListings
from tests.unit.placement.listings import answering, slurm_answers, slurm_node, survey


@pytest.mark.parametrize(("private", "listings"), [("none", 1), ("jobs,usage", 1), ("jobs,nodes", 20)])
async def test_many_logins_list_the_nodes_once(monkeypatch, private, listings):
    monkeypatch.setattr(inventory_refresh, "SHARED", SharedListings())
    answers = slurm_answers([slurm_node("n1")])
    answers["config"] += f"ClusterName             = alpha\nPrivateData             = {private}\n"
    asked = []

    async def query(line):
        asked.append(line)
        await asyncio.sleep(0)
        return await answering(answers)(line)

    def login():
        context = mock.MagicMock(query=query, spare_budget=mock.AsyncMock(), database=mock.AsyncMock())
        context.settings, context.site = survey("slurm")._reader.cluster, SimpleNamespace(cluster="alpha")
        return inventory_refresh.InventoryRefresher(context)

    logins = [login() for _ in range(20)]
    for rounds in (1, 2):
        assert all(await asyncio.gather(*(one._list() for one in logins)))
        assert sum("show node" in line for line in asked) == rounds * listings
    assert {one.inventory.nodes[0].name for one in logins} == {"n1"}
