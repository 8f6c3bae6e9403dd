"""What the rest of the broker counts on, on SQLite and on PostgreSQL alike."""

import asyncio
import time

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from broker.database import commits, controls, jobs, leases, outbox, retention, schema, tables, wakeups
from broker.jobs.lifecycle import Lifecycle
from broker.jobs.phases import Phase
from broker.messages.records import Usage
from broker.messages.requests import Cancel, Hold
from broker.messages.states import State
from broker.worker.supervision import retry
from tests.integration.database import rows


async def test_workers_that_start_together_migrate_once_and_agree_on_the_id(url, opened):
    async def start(database):
        # As a worker does. SQLite does not wait for a lock while a new file is switched to its journal mode.
        return await retry("start", lambda: database.write(schema.migrate), asyncio.Event())

    databases = [opened(url) for _ in range(5)]
    ids = await asyncio.gather(*map(start, databases))
    assert len(set(ids)) == 1
    assert not await databases[0].read(
        lambda db: compare_metadata(MigrationContext.configure(db), tables.metadata)
    )


async def test_tenants_share_a_page_of_new_jobs_once_there_is_a_backlog(database):
    await database.write(rows.add, [rows.job(f"{name}{n}", tenant=name) for name in "abc" for n in range(5)])

    async def page(limit, *but, **options):
        found, more = await database.read(jobs.new_at, "alpha", limit, but, **options)
        return " ".join(job.job_id for job in found), more

    assert await page(3) == ("a0 a1 a2", True)
    assert await page(3, shared=True) == ("a0 b0 c0", True)
    assert await page(4, "a") == ("b0 b1 c0 c1", True)
    assert await page(6, "a", "b") == ("c0 c1 c2 c3 c4", False)
    assert await page(6, "a", "b", "c") == ("", False)


async def test_a_newer_schema_is_refused_and_left_alone(database):
    await database.write(lambda db: db.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'"))
    for attempt in (schema.migrate, schema.rehearse):
        with pytest.raises(schema.Unusable, match="9999, which is newer"):
            await database.write(attempt)


async def test_a_rehearsal_leaves_an_empty_database_empty(url, opened):
    database = opened(url)
    assert (await database.write(schema.rehearse))[0] is None
    assert await database.read(lambda db: sa.inspect(db).get_table_names()) == []


async def test_racing_workers_add_each_job_once(url, database, opened):
    ids = [f"j{number}" for number in range(200)]
    added = await asyncio.gather(
        *(opened(url).write(rows.add, [rows.job(id) for id in order]) for order in (ids, ids[::-1], ids[50:]))
    )
    assert sorted(job.job_id for some in added for job in some) == sorted(ids)
    assert len(await database.read(outbox.unsent, "a", 1000)) == 200
    assert await database.write(rows.add, [rows.job("j0", tenant="b")])


async def test_a_failed_transaction_leaves_nothing(database):
    def fail(db):
        rows.add(db, [rows.job("j")])
        raise LookupError

    before = await database.read(rows.dump)
    with pytest.raises(LookupError):
        await database.write(fail)
    assert await database.read(rows.dump) == before


async def test_a_former_lease_holder_cannot_commit(database):
    (job,) = await database.write(rows.add, [rows.job("j")])
    old = await database.write(rows.lease, "old")
    assert not (await database.write(leases.renew, "new", [["alpha"]], 60)).held
    await database.write(leases.renew, "old", [["alpha"]], -1)
    new = await database.write(rows.lease, "new")
    life = Lifecycle(time.time)
    life.move(job, job, State.QUEUED)
    with pytest.raises(leases.LeaseLost):
        await database.write(commits.write, old, commits.Commit(life.changes))
    await database.write(commits.write, new, commits.Commit(life.changes))
    assert [event.key for event in await database.read(outbox.unsent, "a", 9)] == [
        f"{job.uid}-{n}" for n in (1, 2)
    ]


async def test_a_refused_event_delays_its_own_job_alone(database):
    both = await database.write(rows.add, [rows.job("first"), rows.job("second")])
    await database.write(rows.end, both, 2000)
    events = await database.read(outbox.unsent, "a", 9)
    await database.write(outbox.settle, [events[1].id], [events[0].id], 50)
    assert [event.subject for event in await database.read(outbox.unsent, "a", 9)] == ["second"]
    assert [event.subject for event in await database.read(outbox.refused, "a", 9)] == ["first", "first"]
    assert await database.read(outbox.backlog) == (3, 1000)


async def test_controls_wait_for_their_own_tenants_job_and_keep_their_order(database):
    requests = [("a", "j", Hold(job_id="j"), "trace"), ("b", "j", Hold(job_id="j"), None)]
    await database.write(controls.add, 1000, [*requests, ("a", "j", Cancel(job_id="j"), None)])
    assert await database.read(controls.pending, "alpha", ()) == []
    await database.write(rows.add, [rows.job("j")])
    await database.write(retention.drop_strays, 2000, 600)
    pending = await database.read(controls.pending, "alpha", ())
    assert [(one.request.type, one.traceparent) for one in pending] == [("hold", "trace"), ("cancel", None)]
    assert len((await database.read(rows.dump))["controls"]) == 2


async def test_sites_that_race_keep_to_a_tenants_limit(url, database, opened):
    sites = [f"site{number}" for number in range(4)]
    new = {site: [rows.job(f"{site}-{n}", site=site, phase=Phase.READY) for n in range(5)] for site in sites}
    await database.write(rows.add, [job for some in new.values() for job in some])
    chosen = await asyncio.gather(
        *(opened(url).write(jobs.admit, "a", 7, [job.pk for job in new[site]]) for site in sites)
    )
    assert sum(map(len, chosen)) == 7
    # As a site's next holder finds them, should this one die now.
    loaded = [job for site in sites for job in await database.read(jobs.open_at, site, 0, 9)]
    assert {job.pk for job in loaded if job.admitted} == {pk for some in chosen for pk in some}


async def test_retention_leaves_of_an_old_job_only_what_stops_a_repeat(database):
    used = Usage(elapsed_seconds=1, allocated_cpus=1)
    old = [rows.job(f"old{n}", labels={"k": "v"}, usage=used) for n in range(retention.BATCH + 1)]
    recent, running, unheard = rows.job("recent"), rows.job("running", phase=Phase.LIVE), rows.job("unheard")
    await database.write(rows.add, [*old, recent, running, unheard])
    await database.write(controls.record_keys, 1000, [("a", "key")])
    await database.write(rows.end, old, 2000)
    await database.write(rows.end, [recent], 4000)
    await database.write(rows.send_all)
    await database.write(rows.end, [unheard], 2000)

    async def left():
        while await database.write(retention.trim, 3000):
            pass
        found = await database.read(rows.dump)
        return [len(found[name]) for name in ("specs", "events", "labels", "costs", "request_keys")]

    assert await left() == [3, 5, 0, 0, 0]
    await database.write(rows.send_all)
    assert await left() == [2, 3, 0, 0, 0]
    ((job, digest),) = (await database.read(jobs.find_with_digests, [("a", "old0")])).values()
    assert (job.state, job.seq, job.outcome.message, digest) == ("rejected", 2, "no", "digest of old0")
    assert not await database.write(rows.add, [rows.job("old0")])


async def test_a_commit_on_postgres_wakes_other_workers(servers, opened):
    url = servers.new_postgres_url()
    writer, listener = opened(url), opened(url)
    await writer.write(schema.migrate)
    with listener.wakeups.listen(wakeups.site("alpha")) as wakeup:
        listening = asyncio.create_task(listener.listen())
        # A new listener wakes everyone once, in case a wake-up was missed before it listened.
        await asyncio.wait_for(wakeup.wait(None), 20)
        await writer.write(rows.add, [rows.job("j")])
        await asyncio.wait_for(wakeup.wait(None), 20)
    listening.cancel()
