"""What a job takes of a pool, and what a pool refuses, on every scheduler."""

import msgspec
import pytest

from broker import config
from broker.executors import launch_plan, pooling, registry
from broker.jobs.model import Share
from broker.messages.job import Job
from broker.messages.states import Refusal

GIB = 1024**3
POOL = {"cpus": 8, "memory": "16G", "gpus": 2, "walltime": "2h", "take_jobs_under": "10m", "queue": "fast"}


def settings(scheduler="slurm", **changes):
    pool = {key: value for key, value in (POOL | changes).items() if value is not None}
    return config.parse({"clusters": {"a": {"scheduler": scheduler, "host": "h", "pools": {"p": pool}}}})


def executor(scheduler="slurm", **changes):
    return registry.executor_for(settings(scheduler, **changes).clusters["a"])


def job(header="", **fields):
    return msgspec.convert({"script": f"{header}\ntrue\n", **fields}, Job)


def share(scheduler="slurm", header="", **fields):
    return launch_plan.trial(executor(scheduler), job(header, pool="p", **fields)).pool_share


def test_a_job_that_asks_for_nothing_gets_one_cpu_with_its_part_of_the_memory_and_a_quarter_of_the_time():
    assert share() == Share("p", cpus=1, walltime=1800, memory=2 * GIB)


@pytest.mark.parametrize(
    ("scheduler", "header"),
    [
        ("slurm", "#SBATCH -t 5 -c 2 --mem=3G -n 1 -N 1 -J x -a 1-3"),
        ("slurm", "#SBATCH --time=0:05:00 --cpus-per-task=2 --mem-per-cpu=1536"),
        ("pbs", "#PBS -l walltime=5:00 -l select=1:ncpus=2:mem=3gb -V -S /bin/bash"),
        ("torque", "#PBS -l nodes=1:ppn=2,walltime=300,mem=3gb"),
        ("sge", "#$ -l h_rt=0:5:0,h_vmem=1536M -pe smp 2 -cwd -S /bin/bash -t 1-3 -tc 2"),
    ],
)
def test_directives_for_resources_are_honoured_and_the_request_wins(scheduler, header):
    assert share(scheduler, header) == Share("p", cpus=2, walltime=300, memory=3 * GIB)
    assert share(scheduler, header, resources={"walltime": "1m"}).walltime == 60


@pytest.mark.parametrize(
    ("scheduler", "header", "fields", "named"),
    [
        ("slurm", "", {"resources": {"nodes": 2}}, "job.resources.nodes"),
        ("slurm", "", {"resources": {"tasks": 2}}, "job.resources.tasks"),
        ("slurm", "", {"resources": {"cpus_per_task": 9}}, "job.resources.cpus_per_task"),
        ("slurm", "", {"resources": {"memory": "17G"}}, "job.resources.memory"),
        ("slurm", "", {"resources": {"gpus": 3}}, "job.resources.gpus"),
        ("slurm", "", {"resources": {"walltime": "2h"}}, "job.resources.walltime: .* at most 01:59:00"),
        ("slurm", "", {"queue": "other"}, "job.queue"),
        ("slurm", "", {"exclusive": True}, "job.exclusive"),
        ("slurm", "", {"slurm": {"constraint": "avx2"}}, "job.slurm"),
        ("slurm", "#SBATCH -C avx2", {}, "--constraint=avx2"),
        ("slurm", "#SBATCH -N 2", {}, "--nodes=2"),
        ("slurm", "#SBATCH --mem=0", {}, "--mem=0"),
        ("slurm", "#SBATCH -o out.%4j", {}, "job.stdout"),
        ("pbs", "#PBS -l select=2:ncpus=1", {}, "select=2"),
        ("pbs", "#PBS -l select=1:ncpus=1+1:ncpus=2", {}, "select=1"),
        ("torque", "#PBS -l nodes=n1:ppn=2", {}, "nodes=n1"),
        ("sge", "#$ -pe mpi 4", {}, "-pe mpi 4"),
        ("sge", "#$ -S /usr/bin/python3", {}, "python3"),
    ],
)
def test_what_a_pool_cannot_give_is_refused_by_name_and_never_taken_unasked(scheduler, header, fields, named):
    with pytest.raises(Refusal, match=named):
        share(scheduler, header, **fields)
    short = fields | {"resources": {"walltime": "1m"} | fields.get("resources", {})}
    assert pooling.taken_by(executor(scheduler), job(header, **short)) is None


def test_only_jobs_that_are_known_to_be_short_and_lose_nothing_are_taken_unasked():
    short = {"walltime": "9m"}
    assert pooling.taken_by(executor(), job("echo $HPC_JOB_ID", resources=short, queue="fast")) == "p"
    assert pooling.taken_by(executor(), job(resources={"walltime": "10m"})) is None
    assert pooling.taken_by(executor(job_walltime="1m"), job()) is None
    assert pooling.taken_by(executor(), job("mkdir /scratch/$SLURM_JOB_ID", resources=short)) is None
    assert pooling.taken_by(executor(), job("srun ./solve", resources=short)) is None
    assert pooling.taken_by(executor(memory=None), job(resources=short | {"memory": "1G"})) is None


def test_an_unknown_pool_is_refused_with_those_that_there_are():
    with pytest.raises(Refusal, match="no pool 'q'; it has p"):
        launch_plan.trial(executor(), job(pool="q"))


@pytest.mark.parametrize(
    "changes", [{"cpus": 0}, {"walltime": "90"}, {"walltime": "5s"}, {"job_walltime": "2h"}, {"nodes": 2}]
)
def test_bad_settings_name_their_pool(changes):
    with pytest.raises(config.ConfigError, match=r"clusters\.a\.pools\.p"):
        settings(**changes)


@pytest.mark.parametrize("scheduler", ["slurm", "pbs", "torque", "sge", "host"])
def test_a_worker_does_not_start_with_a_pool_whose_allocations_its_scheduler_cannot_take(scheduler):
    registry.check_settings(settings(scheduler, gpus=None, queue=None))
    if scheduler in ("pbs", "host"):
        with pytest.raises(config.ConfigError, match=r"pools\.p: .*qos"):
            registry.check_settings(settings(scheduler, gpus=None, queue=None, qos="high"))


def test_a_logins_default_for_sbatch_keeps_no_job_out_of_a_pool():
    location = launch_plan.JobLocation(
        job_id="j",
        tag="t-",
        folder="/spool",
        default_workdir="/work",
        absolute=str,
        variables={"SBATCH_OPEN_MODE": "append"},
    )
    plan = launch_plan.plan(executor(), job(pool="p"), location)
    assert plan.pool_share == share() and plan.appends
