"""A flush returns once its caller's changes are stored, and waits for no later ones."""

import asyncio

import pytest

from broker.database import jobs, leases
from broker.jobs.phases import Phase
from broker.messages.states import State
from broker.services.table import PersistentJobTable
from tests.integration.database import rows


@pytest.fixture
async def table(database):
    await database.write(rows.add, [rows.job(f"j{number}", phase=Phase.READY) for number in range(10)])
    table = PersistentJobTable(database, await database.write(rows.lease), {})
    await table.load()
    await table.flush()
    return table


async def test_callers_that_wait_together_share_one_commit_while_other_changes_keep_coming(
    database, table, monkeypatch
):
    first, busy, *others = table.jobs.values()
    write, commits, under_way = database.write, [], asyncio.Event()

    async def write_on_a_busy_site(*arguments):
        commits.append(arguments)
        under_way.set()
        table.touch(busy)
        await asyncio.sleep(0)
        return await write(*arguments)

    async def change(job):
        table.move(job, job, State.WAITING)
        await table.flush()
        (stored,) = await database.read(jobs.by_pk, [job.pk])
        return stored.state

    monkeypatch.setattr(database, "write", write_on_a_busy_site)
    earliest = asyncio.create_task(change(first))
    await under_way.wait()
    assert await asyncio.gather(earliest, *map(change, others)) == [State.WAITING] * 9
    assert len(commits) == 2


async def test_a_flush_with_a_fence_notices_a_lost_lease_although_nothing_has_changed(database, table):
    await database.write(leases.interrupt, table.lease.name)
    await table.flush()
    with pytest.raises(leases.LeaseLost):
        await table.flush(fence=True)
