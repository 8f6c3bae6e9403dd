"""Replaying the journal into a restored database."""

import msgspec
import pytest

from broker.database import outbox, replay, restores, sql
from broker.messages.events import JobState


def accepted(job_id, uid):
    fields = {"tenant": "default", "job_id": job_id, "seq": 1, "state": "accepted", "labels": {}}
    event = msgspec.convert(fields | {"attempt": 1, "time": "2026-01-01T00:00:00Z"}, JobState)
    return replay.Announced(f"{uid}-1", None, event)


@pytest.mark.parametrize("clock_goes_back", [0, 60])
async def test_an_event_that_the_journal_has_twice_is_sent_again_whatever_the_clock_says(
    database, monkeypatch, clock_goes_back
):
    """The journal has an event twice if a subscriber's queue refused it."""
    journal = [accepted("once", "a" * 16), accepted("twice", "b" * 16), accepted("twice", "b" * 16)]
    now = await database.read(sql.now)
    monkeypatch.setattr(sql, "now", lambda _: now)
    await database.write(restores.notice)
    now -= clock_goes_back
    await database.write(restores.notice)

    await database.write(replay.apply, journal, lambda *_: "site")

    assert [event.key for event in await database.read(outbox.unsent, "default", 10)] == [journal[1].key]
