"""A short chaos run with every kind of fault. `scripts/chaos` is the long one."""

import asyncio

import pytest

from tests.faults.chaos.faults import KINDS
from tests.faults.chaos.run import run

pytestmark = pytest.mark.slow


@pytest.mark.timeout(600)
async def test_every_promise_holds_through_every_kind_of_fault():
    # pytest's own timeout would end the test without the unfinished jobs and the workers' logs.
    async with asyncio.timeout(540):
        report = await run(jobs=4 * len(KINDS), fault_count=len(KINDS), seed=1, longest=12, gap=1)
    print(report.figures)
    assert not report.breaches, "\n".join(report.breaches)
    assert len(report.figures["faults by kind"]) == len(set(KINDS))
    assert report.figures["final states"].keys() >= {"completed", "failed", "cancelled"}
    assert report.figures["restores noticed"] > 0
    assert report.figures["ids taken by strangers"] > 0
    assert report.figures["jobs made by a submit that failed"] > 0
