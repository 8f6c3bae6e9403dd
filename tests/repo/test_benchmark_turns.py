"""Comparing commits gives each program its own figures, and lets each go first in turn."""

from benchmarks.compare import take_turns
from tests.support import Worker


def test_each_round_is_credited_to_the_program_that_ran_it_and_the_order_rotates(monkeypatch):
    monkeypatch.setattr(Worker, "default_program", None)
    order = []

    def measure():
        order.append(Worker.default_program)
        return {"seconds": [len(order)]}

    figures = take_turns(measure, {"old": "a", "today": "b"}, 3)
    assert "".join(order) == "abbaab"
    assert figures == {"seconds": {"old": [1, 4, 5], "today": [2, 3, 6]}}
