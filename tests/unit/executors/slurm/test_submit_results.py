"""Answers of sbatch that the recorded sites do not give."""

import pytest

from broker.executors.interface import CommandResult, Deferred, Unclear
from tests.unit.executors.recorder import executor

FAILED = "sbatch: error: Batch job submission failed:"
POLICY = f"{FAILED} Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)\n"
read = executor("slurm").submit_result


@pytest.mark.parametrize(
    "output",
    [
        CommandResult(0, "4\n5\n", ""),
        CommandResult(3, "4\n", ""),
        CommandResult(137, "", ""),
        CommandResult(1, "", f"{FAILED} Words of a later version\n"),
        CommandResult(75, "4\n", "sbatch: error: Slurm job queue full, sleeping and retrying\n"),
    ],
)
def test_whatever_may_have_made_a_job_is_in_doubt(output):
    assert isinstance(read(output), Unclear)


@pytest.mark.parametrize(
    "limit",
    [
        "QOSGrpSubmitJobsLimit",
        "AssocGrpSubmitJobsLimit",
        "AssocMaxSubmitJobLimit",
        "MaxSubmitJobsPerAccount",
        "Reached jobs per hour limit",
    ],
)
def test_each_limit_on_submissions_in_slurms_source_is_waited_out(limit):
    assert isinstance(read(CommandResult(1, "", f"sbatch: error: {limit}\n{POLICY}")), Deferred)
