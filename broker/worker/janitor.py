"""Keeps the store bounded."""

import asyncio
import time

from broker.config import Config
from broker.store import retention
from broker.store.database import Database
from broker.worker.supervision import pause

LEASE = "_janitor"


async def run(config: Config, database: Database, stop: asyncio.Event) -> None:
    keep = config.retention_days * 86400
    while not stop.is_set():
        await database.write(retention.drop_strays, time.time(), config.arrival_window)
        while await database.write(retention.trim, time.time() - keep) and not stop.is_set():
            await asyncio.sleep(0.1)  # SQLite has one writer, and jobs come first
        await pause(min(60, keep / 2, config.arrival_window / 2), stop)
