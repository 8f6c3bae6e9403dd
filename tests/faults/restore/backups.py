"""Backing a rig's database up and restoring it, with the tools that an operator would use."""

import asyncio
import secrets
import sqlite3
import subprocess
from contextlib import closing

from broker.amqp import journal
from sandbox.postgres import _program


def _copy_sqlite(source, target):
    with (
        closing(sqlite3.connect(source, timeout=30)) as old,
        closing(sqlite3.connect(target, timeout=30)) as new,
    ):
        old.backup(new)


def _postgres(program, *words):
    subprocess.run([_program(program), *words], check=True, capture_output=True)


def _restore_postgres(file, url):
    """Tables that the backup lacks go too, since it may be from before a migration."""
    empty = "DROP SCHEMA public CASCADE; CREATE SCHEMA public"
    options = ("--single-transaction", "--set=ON_ERROR_STOP=1", f"--command={empty}", f"--file={file}")
    _postgres("psql", *options, url)


async def back_up(r):
    url, file = r.settings["database_url"], r.dir / f"backup-{secrets.token_hex(3)}"
    if url.startswith("sqlite"):
        await asyncio.to_thread(_copy_sqlite, url.removeprefix("sqlite:///"), file)
    else:
        await asyncio.to_thread(_postgres, "pg_dump", f"--file={file}", url)
    return file


async def restore(r, file):
    """Restore in place, so that workers which keep running find the older data at the same address."""
    url = r.settings["database_url"]
    if url.startswith("sqlite"):
        await asyncio.to_thread(_copy_sqlite, file, url.removeprefix("sqlite:///"))
    else:
        await asyncio.to_thread(_restore_postgres, file, url)


async def lose_journal(r):
    await r.channel.queue_delete(journal.name(r.names))
