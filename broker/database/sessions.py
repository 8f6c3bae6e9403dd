"""The dashboard's sessions."""

import sqlalchemy as sa

from broker.database.tables import sessions

# Signing in once more ends the oldest, so that no token can fill the database.
MAX_PER_TOKEN = 1000


def add(db: sa.Connection, key: str, owner: str, token: bytes, now: float, expires: float) -> None:
    owned = sa.select(sessions.c.key).where(sessions.c.owner == owner).order_by(sessions.c.expires.desc())
    db.execute(sa.delete(sessions).where(sessions.c.key.in_(owned.offset(MAX_PER_TOKEN - 1))))
    db.execute(sa.delete(sessions).where(sessions.c.expires < now))
    db.execute(sa.insert(sessions).values(key=key, owner=owner, token=token, expires=expires))


def token(db: sa.Connection, key: str, now: float) -> bytes | None:
    query = sa.select(sessions.c.token).where(sessions.c.key == key, sessions.c.expires > now)
    return db.execute(query).scalar()


def remove(db: sa.Connection, key: str) -> None:
    db.execute(sa.delete(sessions).where(sessions.c.key == key))
