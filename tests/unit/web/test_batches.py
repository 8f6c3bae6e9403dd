"""Concurrent HTTP calls share a transaction, unless one of them is costly."""

import asyncio
from types import SimpleNamespace

from broker.api.calls import Caller, Command
from broker.messages.requests import Cancel
from broker.web.batches import Batches


async def test_a_cancel_by_labels_has_a_transaction_to_itself():
    transactions = []

    async def execute(commands):
        transactions.append([command.request.job_id for command in commands])
        return transactions[-1]

    ids = ["a", "b", None, None, "c", "d"]
    requests = [Cancel(job_id=id) if id else Cancel(labels={"run": "1"}) for id in ids]
    batches = Batches(SimpleNamespace(execute=execute))
    replies = await asyncio.gather(*(batches.execute([Command(Caller("t"), one)]) for one in requests))
    assert transactions == [["a", "b"], [None], [None], ["c", "d"]]
    assert replies == [[id] for id in ids]
