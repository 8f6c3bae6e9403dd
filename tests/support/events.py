"""A plain AMQP subscriber that keeps every event."""

import json
from collections import defaultdict
from itertools import pairwise

from broker.jobs.transitions import TRANSITIONS
from broker.messages.states import FINAL_STATES, State
from tests.support.waiting import PATIENCE, until


class EventLog:
    def __init__(self):
        self.messages = []  # as delivered, repeats and all
        self.all = []  # the bodies of first deliveries
        self._seen = {}
        self._changes = defaultdict(list)
        self._contradictions = []

    async def deliver(self, message):
        self.messages.append(message)
        event, id = json.loads(message.body), message.headers["ce-id"]
        if id not in self._seen:
            self._seen[id] = event
            self.all.append(event)
            if "seq" in event:
                self._changes[event["tenant"], event["job_id"], event.get("index")].append(event)
        elif self._seen[id] != event:
            self._contradictions.append((self._seen[id], event))

    def changes(self, job_id, index=None, tenant="default"):
        return self._changes.get((tenant, job_id, index), [])

    def states(self, job_id, index=None, tenant="default"):
        return [event["state"] for event in self.changes(job_id, index, tenant)]

    def matching(self, **fields):
        return [event for event in self.all if fields.items() <= event.items()]

    async def first(self, timeout=PATIENCE, **fields):
        """Wait for an event with these fields."""
        return (await until(lambda: self.matching(**fields), f"an event with {fields}", timeout))[0]

    async def reaches(self, job_id, *states, index=None, tenant="default", after=0, timeout=PATIENCE):
        """Wait for a change to one of the states with a `seq` above `after`. Another end fails at once."""

        def check():
            changes = self.changes(job_id, index, tenant)[after:]
            found = next((event for event in changes if event["state"] in states), None)
            assert found or not changes or changes[-1]["state"] not in FINAL_STATES, changes[-1]
            return found

        try:
            return await until(check, f"{job_id} to be {' or '.join(states)}", timeout, 0.02)
        except AssertionError as error:
            error.add_note(f"its states: {self.states(job_id, index, tenant)}")
            raise

    async def end(self, job_id, **options):
        return await self.reaches(job_id, *FINAL_STATES, **options)

    def check(self):
        """What is promised of every job's events."""
        assert not self._contradictions
        for changes in self._changes.values():
            assert [event["seq"] for event in changes] == list(range(1, len(changes) + 1)), changes
            for earlier, later in pairwise(changes):
                assert later["previous"] == earlier["state"], changes
                assert later["state"] in TRANSITIONS[State(earlier["state"])], changes
