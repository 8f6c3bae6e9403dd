"""A worker that was cut off while it held a lock keeps no other from starting."""

import asyncio

from sqlalchemy.util import await_only

from broker.database import schema, sql
from tests.support import until

ABANDONED = f"""
    SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
    AND state = 'idle in transaction' AND state_change < now() - interval '{sql.ABANDONED_AFTER}'
"""


async def test_a_worker_starts_although_the_only_other_was_cut_off_while_it_started(servers, opened):
    url, given_up = servers.new_postgres_url(), asyncio.Event()
    lost, fresh = opened(url), opened(url)
    database_id = await fresh.write(schema.migrate)

    def start_and_fall_silent(db):
        # PostgreSQL's own timeout does not run for a client that stops in the middle of a statement.
        db.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        schema.migrate(db)
        await_only(given_up.wait())

    silent = asyncio.create_task(lost.write(start_and_fall_silent))
    try:
        await until(lambda: fresh.read(lambda db: db.exec_driver_sql(ABANDONED).scalar()), interval=0.5)
        assert await fresh.write(schema.migrate) == database_id
    finally:
        given_up.set()
        await asyncio.gather(silent, return_exceptions=True)
