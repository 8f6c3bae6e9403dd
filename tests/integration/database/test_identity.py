"""Each namespace is served from only one database."""

import asyncio
import sqlite3
from contextlib import closing

from broker.amqp import topology
from tests.support import until
from tests.support.commands import command, refusal_to_start


async def consumers(r, count):
    return await topology.workers(r.connection, r.names) == count


async def test_another_store_is_refused_until_it_is_adopted(rig):
    r = await rig(database="postgres", workers=2)  # they start together, on an empty database
    fresh = f"sqlite:///{r.dir}/fresh.db"
    config = r.write_config(database_url=fresh)
    stranger = r.spawn_worker(database_url=fresh)
    assert await stranger.exited(60) == 2
    assert "belongs to another database" in stranger.log
    assert "hpc-broker store adopt" in stranger.log
    await until(lambda: consumers(r, 2), "both workers to consume")
    checked = await command(config, "check", "--json")
    assert [(one["subject"], one["check"]) for one in checked.lines if one["result"] != "ok"] == [
        ("RabbitMQ", "database")
    ]

    refused = await command(config, "store", "adopt")
    assert refused.status == 1
    assert "2 of its workers are running" in refused.err
    assert (await command(r.config_file, "store", "adopt")).status == 0  # it is theirs already
    assert await asyncio.gather(*(worker.stop() for worker in r.workers[:2])) == [0, 0]
    await until(lambda: consumers(r, 0), "RabbitMQ to see that they have gone")
    assert (await command(config, "store", "adopt")).status == 0

    assert "belongs to another database" in await refusal_to_start(r.config_file)
    assert (await command(config, "check")).status == 0

    with closing(sqlite3.connect(r.dir / "fresh.db")) as db, db:
        db.execute("UPDATE alembic_version SET version_num = '9999'")
    assert "upgrade hpc-broker" in await refusal_to_start(config)
