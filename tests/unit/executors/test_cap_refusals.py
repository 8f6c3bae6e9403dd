"""What Son of Grid Engine 8.1.9, OpenPBS 23.06.06 and Torque 6.1.3 said when a job was over a limit."""

import pytest

from broker.executors.interface import CommandResult, Deferred, Rejected
from tests.unit.executors.recorder import captured, executor

SGE = captured("sge", "by_hand")


def said(status, words):
    return CommandResult(status=status, stdout="", stderr=f"qsub: {words}\n")


AT_A_CAP = [
    ("sge", SGE["max_u_jobs"]),
    ("sge", SGE["max_jobs"]),
    ("pbs", said(38, "would exceed queue generic's per-user limit")),
    ("pbs", said(38, "Maximum number of jobs for user pbs already in queue capped")),
    (
        "torque",
        said(
            228,
            "submit error (Maximum number of jobs already in queue for user MSG=total number of current "
            "user's jobs exceeds the queue limit: user torque@head, queue capped)",
        ),
    ),
]
TOO_LARGE = [
    ("sge", SGE["refused: array_too_big"]),
    ("pbs", said(3, "Array job exceeds server or queue size limit")),
    (
        "torque",
        said(235, "submit error (Bad Job Array Request MSG=Requested array size too large, limit is 20)"),
    ),
]


def reading(scheduler, output):
    reader = executor(scheduler)
    result = reader.submit_result(output)
    return type(result), reader.refused_at_cap(result.message), reader.refused_array(result.message)


@pytest.mark.parametrize(("scheduler", "output"), AT_A_CAP)
def test_a_cap_on_queued_jobs_is_recognised(scheduler, output):
    assert reading(scheduler, output) == (Deferred, True, False)


@pytest.mark.parametrize(("scheduler", "output"), TOO_LARGE)
def test_an_array_that_is_too_large_is_recognised(scheduler, output):
    assert reading(scheduler, output) == (Rejected, False, True)
