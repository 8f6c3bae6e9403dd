"""Statements that take many rows."""

import pytest
import sqlalchemy as sa

from broker.database import sql, tables

SPECS = tables.specs


def stored(db):
    return dict(db.execute(sa.select(SPECS.c.job, SPECS.c.data)).all())


@pytest.mark.parametrize("bad", [{"job": 1, "data": b"again"}, {"job": 9, "data": None}])
async def test_one_bad_row_leaves_none_of_the_rows_before_it(database, bad):
    good = [{"job": number, "data": b"new"} for number in range(1, 4)]
    with pytest.raises(sa.exc.IntegrityError):
        await database.write(sql.execute_many, sa.insert(SPECS), [*good, bad])
    assert await database.read(stored) == {}

    await database.write(sql.execute_many, sa.insert(SPECS), good)
    assert await database.read(stored) == {1: b"new", 2: b"new", 3: b"new"}
