"""A log that the user appends to is neither emptied by the wrapper nor renamed before a retry."""

import re

import pytest

from broker import Job, config
from broker.executors import launch_plan, registry
from broker.services.site import retrier
from broker.spool import launch
from tests.support.records import queued


@pytest.mark.parametrize(
    ("scheduler", "directive", "appends"),
    [("slurm", "#SBATCH --open-mode=append", True), ("slurm", "", False), ("sge", "#$ -o all.log", True)],
)
def test_the_wrapper_and_a_retry_agree_on_whether_a_log_is_appended_to(scheduler, directive, appends):
    executor = registry.executor_for(config.Cluster(scheduler=scheduler, host="login"))
    plan = launch_plan.trial(executor, Job(script=f"#!/bin/sh\n{directive}\ntrue\n"))
    _, job = queued()
    assert retrier._truncates(job, {job.pk: plan}) is not appends
    assert re.findall(r"hb_append=(1?)", launch.launch_file(plan, executor.job_shell, 1)) == ["1" * appends]
