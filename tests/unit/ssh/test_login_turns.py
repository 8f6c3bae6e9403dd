"""Logins to one node take turns, and one that hangs gives its turn up."""

import asyncio

import pytest

from broker.ssh.login_turns import AT_ONCE, LONGEST_TURN, turn
from tests.model.clock import virtual_loop


@pytest.mark.parametrize(("seconds", "turn_lasts"), [(1, 1), (600, LONGEST_TURN)])
def test_logins_begin_a_few_at_a_time_on_each_node(monkeypatch, seconds, turn_lasts):
    async def log_in(node):
        async with turn(node):
            began = asyncio.get_running_loop().time()
            await asyncio.sleep(seconds)
        return began

    async def all_of_them():
        return await asyncio.gather(*map(log_in, ["a"] * 3 * AT_ONCE + ["b"]))

    with asyncio.Runner(loop_factory=lambda: virtual_loop(monkeypatch)) as runner:
        times = runner.run(all_of_them())
    waves = [wave * turn_lasts for wave in range(3) for _ in range(AT_ONCE)]
    assert [round(time - times[0]) for time in times] == [*waves, 0]
