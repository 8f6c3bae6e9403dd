"""Leases are renewed while SQLite has a long queue of other work."""

import asyncio
import threading
import time

from broker.database.engine import open_database


async def test_a_write_for_leases_does_not_wait_for_the_queue(tmp_path):
    database, renewed, before = open_database(f"sqlite:///{tmp_path}/db"), threading.Event(), []

    def slow(_):
        if not renewed.is_set():
            before.append(time.sleep(0.05))

    queue = asyncio.gather(*(database.write(slow) for _ in range(400)))
    await asyncio.sleep(0)
    await database.for_leases().write(lambda _: renewed.set())
    await queue
    await database.close()
    assert len(before) < 200
