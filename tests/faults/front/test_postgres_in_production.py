"""PostgreSQL with a standby, behind PgBouncer, and named by the URLs that `psql` takes."""

import asyncio
import secrets
import shutil
import zlib

import asyncpg
import pytest

from broker.config import ConfigError
from broker.database.engine import DatabaseUnavailable, open_database
from sandbox.pgbouncer import PgBouncer
from sandbox.postgres import Postgres
from sandbox.relay import Relay
from tests.faults.front.tenants import IDLE_JOB
from tests.support import GATE, Rig, until


@pytest.fixture
def directory(box):
    yield (path := box.dir / f"production-{secrets.token_hex(4)}")
    shutil.rmtree(path)


async def test_a_worker_follows_the_primary(servers, directory):
    standby = Postgres(directory / "standby")
    with Postgres(directory / "primary") as primary:
        url = primary.create_database()
        standby.make_standby_of(primary)
        with standby:
            primary.sql("ALTER SYSTEM SET synchronous_standby_names = '*'; SELECT pg_reload_conf()")
            # The standby is first in the list. The old primary stays up, and only becomes read-only.
            both = url.replace("@", f"@127.0.0.1:{standby.port},")
            async with Rig(servers, database=both) as r:
                job_id = await r.submit(GATE)
                await r.events.reaches(job_id, "running")

                primary.sql("ALTER SYSTEM SET default_transaction_read_only = on; SELECT pg_reload_conf()")
                await until(lambda: "read-only" in r.worker.log)
                await asyncio.to_thread(standby.sql, "SELECT pg_promote()")

                await r.open_gate(job_id)
                assert (await r.end(job_id)).state == "completed"
                assert (await r.run()).state == "completed"
                assert standby.sql("SELECT count(*) FROM jobs", url.rpartition("/")[2]) == "2"


async def test_two_workers_run_jobs_through_pgbouncer(servers, directory):
    postgres = servers.box.postgres
    with PgBouncer(
        directory, target_port=postgres.port, user=postgres.user, password=postgres.password
    ) as pooler:
        url = pooler.through(servers.new_postgres_url())
        async with Rig(servers, database=url, workers=2) as r:
            status = await r.run("echo pooled")
            pieces = await asyncio.gather(*(r.client.logs(status.job_id) for _ in range(4)))
            assert {piece.text for piece in pieces} == {"pooled\n"}
            assert not [entry for worker in r.workers for entry in worker.entries("interrupted")]
        assert await setting(url, "idle_in_transaction_session_timeout") == "8s"


async def test_a_slow_rerun_does_not_keep_the_requests_before_it_from_being_recorded(servers):
    async with Rig(servers, database="postgres", workers=0) as r:
        db = await asyncpg.connect(r.settings["database_url"])
        await db.execute("SELECT pg_advisory_lock($1)", zlib.crc32(b"rerun default"))
        await r.publish("default.submit", {"type": "submit", "job_id": "job", "job": IDLE_JOB})
        for kind in ("cancel", "rerun"):
            await r.publish(f"default.{kind}", {"type": kind, "job_id": "job"})
        await r.start_worker()
        await r.events.reaches("job", "cancelled")
        await db.close()


async def setting(url, name="port"):
    database = open_database(url)
    try:
        return await database.read(lambda db: db.exec_driver_sql(f"SHOW {name}").scalar())
    finally:
        await database.close()


@pytest.mark.parametrize(
    "form",
    [
        "{login}@127.0.0.1:{port}/postgres?connect_timeout=5&channel_binding=prefer&gssencmode=disable",
        "{login}@127.0.0.1:{port}/postgres?keepalives=1&keepalives_idle=30&target_session_attrs=read-write",
        "{login}@127.0.0.1:{refusing},127.0.0.1:{silent},127.0.0.1:{port}/postgres?connect_timeout=2",
        "{login}@/postgres?host=127.0.0.1,127.0.0.1&port={refusing},{port}",
        "{login}@127.0.0.1?port={port}&dbname=postgres&application_name=mine",
        "{login}@/postgres?hostaddr=127.0.0.1&port={port}",
    ],
)
async def test_a_url_that_psql_takes_reaches_the_server(servers, form):
    postgres = servers.box.postgres
    with Relay(postgres.port) as refusing, Relay(postgres.port) as silent:
        refusing.refuse()
        silent.freeze()
        ports = {"port": postgres.port, "refusing": refusing.port, "silent": silent.port}
        url = "postgresql://" + form.format(login=f"{postgres.user}:{postgres.password}", **ports)
        assert await setting(url) == str(postgres.port)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("connect_timeout=soon", "connect_timeout must be a whole number"),
        ("gssencmode=require", "does not support gssencmode=require"),
        ("sslmod=disable", "sslmod"),
        ("sslmode=maybe", "sslmode"),
        ("channel_binding=require", "SSL"),
    ],
)
async def test_an_option_that_cannot_be_honoured_is_named(servers, query, cause):
    with pytest.raises((ConfigError, DatabaseUnavailable), match=cause):
        await setting(f"{servers.box.postgres.url}?{query}")
