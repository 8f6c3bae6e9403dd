"""Queries that need SSH. Any worker may receive one, but only the site's lease holder may answer it."""

import asyncio
import secrets
import time
from collections.abc import Collection

import msgspec
import sqlalchemy as sa

from broker.database import sql, wakeups
from broker.database.engine import Database
from broker.database.tables import asks
from broker.messages.replies import Error, Reply
from broker.messages.requests import Query
from broker.messages.states import Code, Refusal

TIMEOUT = 20


class Question(msgspec.Struct):
    tenant: str
    request: Query


async def ask(database: Database, site: str, question: Question) -> Reply:
    """Wait for the site's answer. Raises a Refusal if that is an error, or if none comes."""
    id = secrets.token_hex(12)
    with database.wakeups.listen(f"{wakeups.ANSWERS}:{site}") as wakeup:
        await database.write(_put, id, site, msgspec.msgpack.encode(question))
        try:
            async with asyncio.timeout(TIMEOUT):
                data = None
                while data is None:
                    await wakeup.wait()
                    data = await database.read(_answer, id)
        except TimeoutError:
            raise Refusal(Code.UNAVAILABLE, f"{site} did not answer within {TIMEOUT} s") from None
        finally:
            await database.write(_remove, id)
    reply: Reply = msgspec.msgpack.decode(data, type=Reply)
    if isinstance(reply, Error):
        raise Refusal(reply.code, reply.message)
    return reply


def _put(db: sa.Connection, id: str, site: str, question: bytes) -> None:
    db.execute(sa.insert(asks), {"id": id, "site": site, "time": time.time(), "question": question})
    sql.wake(db, wakeups.asks(site))


def _answer(db: sa.Connection, id: str) -> bytes | None:
    return db.execute(sa.select(asks.c.answer).where(asks.c.id == id)).scalar()


def _remove(db: sa.Connection, id: str) -> None:
    db.execute(sa.delete(asks).where(asks.c.id == id))


def unanswered(db: sa.Connection, site: str, known: Collection[str]) -> dict[str, Question]:
    query = sa.select(asks.c.id, asks.c.question).where(asks.c.site == site, asks.c.answer.is_(None))
    return {
        id: msgspec.msgpack.decode(data, type=Question) for id, data in db.execute(query) if id not in known
    }


def answer(db: sa.Connection, site: str, id: str, reply: Reply) -> None:
    db.execute(sa.update(asks).where(asks.c.id == id).values(answer=msgspec.msgpack.encode(reply)))
    sql.wake(db, f"{wakeups.ANSWERS}:{site}")
