"""A restore between two steps of the relay. It runs in this process, so that the test sets the order."""

import asyncio
from contextlib import aclosing

import pytest

from broker import config
from broker.amqp import journal
from broker.api import submits
from broker.api.calls import Caller, Command
from broker.consumers import relay, replay
from broker.database import jobs, leases, outbox, restores, schema
from broker.database.engine import open_database
from broker.messages.job import Job
from broker.messages.requests import Submit
from tests.faults.restore.backups import back_up, restore
from tests.support.waiting import PATIENCE, until


@pytest.fixture
async def r(rig, database):
    """A rig that has no worker. Its backup was taken before the job `late` was accepted and announced."""
    r = await rig(database=database, workers=0)
    r.config, r.database, r.written = config.parse(r.settings), open_database(r.settings["database_url"]), {}
    await r.database.write(schema.migrate)
    r.lease, r.stop = await r.database.write(leases.interrupt, relay.LEASE), asyncio.Event()
    r.relay = asyncio.create_task(relay.run(r.config, r.database, r.written, r.lease, r.stop))
    await r.database.write(accept, r, "early")
    await published(r)
    r.backup = await back_up(r)
    await r.database.write(accept, r, "late")
    await published(r)
    await r.events.reaches("late", "accepted")
    yield r
    r.relay.cancel()
    await asyncio.wait([r.relay])
    await r.database.close()


def accept(db, r, job_id):
    request = Submit(job_id=job_id, job=Job(script="true"))
    submits.record(db, r.config, lambda *_: None, [(Command(Caller("default"), request), request)])


async def published(r):
    async def is_empty():
        return not await r.database.read(outbox.tenants_waiting)

    await until(is_empty, "the outbox to be empty")


async def test_a_relay_publishes_nothing_between_the_notice_of_a_restore_and_the_replay(r):
    def repeat_and_notice(db):
        accept(db, r, "late")
        assert restores.notice_unless_whole(db, r.written)

    await restore(r, r.backup)
    await r.database.write(repeat_and_notice)
    r.stop.set()  # The relay publishes what it may, and ends.
    await asyncio.wait([r.relay], timeout=PATIENCE)

    assert await r.database.read(outbox.tenants_waiting) == ["default"]
    assert r.relay.exception()
    await replay.catch_up(r.config, r.database, r.connection)
    assert not await r.database.read(outbox.tenants_waiting)
    assert r.events.states("late") == ["accepted"]


async def test_a_restore_during_the_comparison_with_the_journal_is_noticed(r, monkeypatch):
    r.stop.set()
    await r.relay
    read, backups = journal.read, [r.backup]

    async def read_and_restore(*arguments):
        async with aclosing(read(*arguments)) as pages:
            async for page in pages:
                yield page
        if backups:
            await restore(r, backups.pop())

    monkeypatch.setattr(journal, "read", read_and_restore)
    await replay.catch_up(r.config, r.database, r.connection)

    assert not backups and (await r.database.read(restores.state)).reconciling
    assert await r.database.read(jobs.find, [("default", "late")])
