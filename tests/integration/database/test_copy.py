"""Moving from SQLite to PostgreSQL."""

import pytest

from broker.database import controls, copy, leases, schema, tables
from broker.database.engine import DatabaseUnavailable
from broker.messages.requests import Hold
from tests.integration.database import rows
from tests.support import GATE
from tests.support.commands import command, refusal_to_start


@pytest.fixture
async def old(tmp_path, opened):
    """The URL of a closed SQLite database with jobs. Three control requests were added and then deleted."""
    url = f"sqlite:///{tmp_path}/old.db"
    database = opened(url)
    await database.write(schema.migrate)
    added = await database.write(rows.add, [rows.job(f"j{n}", labels={"k": "é"}) for n in range(2100)])
    await database.write(rows.end, added[:5], 2000.123456)
    await database.write(controls.add, 1000, [("a", "j9", Hold(job_id="j9"), None)] * 3)
    await database.write(lambda db: db.execute(tables.controls.delete()))
    await database.close()
    return url


async def test_every_row_arrives_and_no_id_is_given_twice(old, servers, opened):
    source, target = opened(old), opened(servers.new_postgres_url())
    before = await (reader := opened(old)).read(rows.dump)
    await reader.close()
    await target.write(schema.migrate)  # a worker was pointed at it too early
    assert (await copy.copy(source, target))["jobs"] == 2100
    assert await target.read(rows.dump) == before | {"workers": []}

    (job,) = await target.write(rows.add, [rows.job("new")])
    await target.write(controls.add, 1000, [("a", "new", Hold(job_id="new"), None)])
    assert job.pk == 2101
    assert [one.id for one in await target.read(controls.pending, "alpha", ())] == [4]
    with pytest.raises(copy.CannotCopy, match="already, and is out of date"):
        await copy.copy(source, opened(servers.new_postgres_url()))


async def test_a_target_in_use_is_refused_and_the_old_store_serves_on(old, servers, opened):
    source, target = opened(old), opened(servers.new_postgres_url())
    await target.write(schema.migrate)
    await target.write(rows.lease)
    with pytest.raises(copy.CannotCopy, match="a worker is using"):
        await copy.copy(source, target)
    await target.write(leases.retire, None)
    await target.write(rows.add, [rows.job("theirs")])
    with pytest.raises(copy.CannotCopy, match="holds jobs already"):
        await copy.copy(source, target)
    assert await source.write(schema.migrate)


async def test_an_interrupted_copy_leaves_neither_store_usable_until_it_is_finished(old, servers, opened):
    source, target = opened(old), opened(servers.new_postgres_url())
    await target.write(schema.migrate)

    def run(*statements):
        return target.write(lambda db: [db.exec_driver_sql(one) for one in statements])

    await run(
        "CREATE FUNCTION die() RETURNS trigger AS "
        "'BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); RETURN NULL; END' LANGUAGE plpgsql",
        "CREATE CONSTRAINT TRIGGER at_commit AFTER UPDATE ON identity INITIALLY DEFERRED "
        "FOR EACH ROW EXECUTE FUNCTION die()",
    )
    with pytest.raises(DatabaseUnavailable):
        await copy.copy(source, target)
    with pytest.raises(schema.Unusable, match="was interrupted; run it again"):
        await (worker := opened(old)).write(schema.migrate)
    await worker.close()
    with pytest.raises(copy.CannotCopy, match="run that one again"):
        await copy.copy(source, opened(servers.new_postgres_url()))
    await run("DROP TRIGGER at_commit ON identity")
    assert (await copy.copy(source, target))["jobs"] == 2100


async def test_live_jobs_go_on_in_postgres(rig, servers):
    r, url = await rig(), servers.new_postgres_url()
    script = f"echo run >> runs\n{GATE}"
    running, held = await r.submit(script), await r.submit("echo run >> runs", hold=True)
    await r.events.reaches(running, "running")
    await r.events.reaches(held, "held")
    r.worker.pause()
    refused = await command(r.config_file, "store", "copy", url)
    assert refused.status == 1
    assert "stop its worker first" in refused.err

    assert await r.worker.stop() == 0
    copied = await command(r.config_file, "store", "copy", url)
    assert (copied.status, copied.err) == (0, "")
    assert "Copied 2 jobs" in copied.out
    assert servers.box.postgres.password not in copied.out

    assert "has been copied to postgresql://" in await refusal_to_start(r.config_file)
    await r.start_worker(database_url=url)
    await r.submit(script, running)
    await r.client.release(held)
    await r.open_gate(running)
    for job_id in (running, held):
        status = await r.end(job_id)
        assert (status.state, await r.read(status, "runs")) == ("completed", "run\n")
