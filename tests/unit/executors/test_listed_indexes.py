"""Indexes that a scheduler cannot take as they are are numbered anew, and mapped back."""

import pytest

from broker import Array, Job, config
from broker.executors import launch_plan, registry

SQUARES = [n * n for n in range(2000)]


@pytest.mark.parametrize(
    ("scheduler", "option", "first"),
    [
        ("slurm", "--array=0-1999", 0),
        ("sge", "-t 1-2000:1", 1),
        ("pbs", "-J 0-1999:1", 0),
        ("torque", "-t 0-1999", 0),
        ("host", " 2000 2000 ", 0),
    ],
)
def test_a_long_uneven_list_is_counted_by_the_scheduler_and_mapped_back(scheduler, option, first):
    executor = registry.executor_for(config.Cluster(scheduler=scheduler, host="login"))
    submission = launch_plan.trial(executor, Job(script="true", array=Array(indexes=SQUARES))).submission
    numbering, natives = submission.numbering, range(first, first + len(SQUARES))

    assert option in " ".join(submission.argv)
    assert [numbering.index(native) for native in natives] == SQUARES
    assert [numbering.native(index) for index in SQUARES] == list(natives)
    assert numbering.index(natives.stop) is numbering.index(first - 1) is None
