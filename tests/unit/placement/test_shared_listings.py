"""Logins on one cluster share a listing of its nodes, unless they may see different ones."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest

from broker.services.site import inventory_refresh
from broker.services.site.shared_listings import SharedListings
from tests.unit.placement.listings import answering, recorded, slurm_answers, slurm_node, survey


async def twenty_logins_list(monkeypatch, scheduler, answers, command):
    """Returns how often the command is run for each round of listings."""
    monkeypatch.setattr(inventory_refresh, "SHARED", SharedListings())
    asked = []

    async def query(line):
        asked.append(line)
        await asyncio.sleep(0)
        return await answering(answers)(line)

    # Mocks are slow to make. A login keeps its state in its refresher, so all can have one context.
    context = mock.MagicMock(query=query, spare_budget=mock.AsyncMock(), database=mock.AsyncMock())
    context.settings, context.site = survey(scheduler)._reader.cluster, SimpleNamespace(cluster="alpha")
    logins = [inventory_refresh.InventoryRefresher(context) for _ in range(20)]
    for _ in range(2):
        assert all(await asyncio.gather(*(one._list() for one in logins)))
    assert all(one.inventory.nodes for one in logins)
    return sum(command in line for line in asked) / 2


@pytest.mark.parametrize(("private", "listings"), [("none", 1), ("jobs,usage", 1), ("jobs,nodes", 20)])
async def test_many_logins_list_slurms_nodes_once(monkeypatch, private, listings):
    answers = slurm_answers([slurm_node("n1")])
    answers["config"] += f"ClusterName             = alpha\nPrivateData             = {private}\n"
    assert await twenty_logins_list(monkeypatch, "slurm", answers, "show node") == listings


@pytest.mark.parametrize(("scheduler", "recording"), [("pbs", "openpbs-varied"), ("torque", "torque-varied")])
@pytest.mark.parametrize(("user", "listings"), [("user", 1), ("boss", 20), ("root", 20)])
async def test_only_privileged_logins_list_the_nodes_of_pbs_for_themselves(
    monkeypatch, scheduler, recording, user, listings
):
    answers = recorded(recording) | {"login": f"{user}\nusers\n"}
    answers["server"] = answers["server"].rstrip() + "\n    operators = other@*,boss@login\n"
    assert await twenty_logins_list(monkeypatch, scheduler, answers, "pbsnodes") == listings
