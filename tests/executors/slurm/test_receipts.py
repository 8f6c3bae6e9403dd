"""What sbatch, squeue and sacct said when run by hand on Slurm 22.05.8."""

import pytest

from broker.executors.interface import Accepted, Deferred, Output, Rejected, SchedulerError, Sought, Unclear
from tests.executors.sandbox_tape import PREFIX, TAG, answering, captured, executor

SAID = captured("slurm", "by_hand")
SOUGHT = [Sought(TAG, "1", 0)]
read = executor("slurm").receipt


@pytest.mark.parametrize(
    ("case", "native_id"),
    [
        ("sentence", "3"),
        ("id", "4"),
        ("id and cluster", "5"),
        ("sentence and cluster", "6"),
        ("warning", "8"),
    ],
)
def test_each_form_of_an_id(case, native_id):
    assert read(SAID[case]) == Accepted(native_id)


@pytest.mark.parametrize("case", [case for case in SAID if case.startswith("refused")])
def test_a_lasting_refusal_keeps_slurms_words(case):
    assert read(SAID[case]) == Rejected(SAID[case].stderr.strip())


@pytest.mark.parametrize(
    ("case", "down"),
    [
        ("submit limit", False),
        ("closed partition", False),
        ("down", True),
        ("cluster lookup without the database", True),
    ],
)
def test_a_passing_refusal_is_tried_again(case, down):
    assert read(SAID[case]) == Deferred(SAID[case].stderr.strip(), down)


@pytest.mark.parametrize(
    "output",
    [
        *(SAID[case] for case in ("frozen", "retrying", "quiet", "test only", "wait")),
        Output(0, "4\n5\n", ""),
        Output(137, "", ""),
        Output(1, "", "sbatch: error: Batch job submission failed: Words of a later version\n"),
        # A site's plugin may repeat the user's text ahead of the controller's answer.
        Output(1, "", f"sbatch: error: Invalid partition name\n{SAID['frozen'].stderr}"),
    ],
)
def test_whatever_may_have_made_a_job_is_in_doubt(output):
    assert isinstance(read(output), Unclear)


async def test_a_frozen_controller_or_a_dead_database_is_no_answer():
    slurm = executor("slurm")
    with pytest.raises(SchedulerError, match="Socket timed out"):
        await slurm.queue(answering(SAID["squeue frozen"]), PREFIX, [])
    for ask in (slurm.history, slurm.usage):
        with pytest.raises(SchedulerError, match="Connection refused"):
            await ask(answering(SAID["sacct without its database"]), SOUGHT)


async def test_a_site_without_accounting_is_asked_once():
    slurm, run = executor("slurm"), answering(SAID["no accounting"])
    assert await slurm.history(run, SOUGHT) == []
    assert await slurm.usage(run, SOUGHT) is None


async def test_the_version():
    slurm = executor("slurm")
    assert await slurm.version(answering(SAID["version"])) == "Slurm 22.05.8"
    assert await slurm.version(answering(Output(127, "", "sh: 1: sbatch: not found"))) is None
