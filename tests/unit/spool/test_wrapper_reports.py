"""What a restore learns from a wrapper's report, once the exit record has left the inbox."""

import pytest

from broker.spool.folders import _reported_exit


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ("pid 7\n", None),
        ("pid 7\ncontinued\n", None),
        ("pid 7\n0\n", (0, False)),
        ("pid 7\n143\n", (143, False)),
        ("pid 7\ncontinued\n143\n", (143, False)),
        ("pid 7\nTerminated\n143\n", (143, True)),
        ("pid 7\nTerminated\ncontinued\n143\n", (143, True)),
    ],
)
def test_only_the_shells_remark_shows_that_a_signal_killed_the_script(report, expected):
    found = _reported_exit(report)
    assert (found and (found.code, found.killed)) == expected
