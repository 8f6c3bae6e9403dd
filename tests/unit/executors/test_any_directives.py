"""Whatever a script's directives say, planning and placing the job gives an answer or a Refusal, quickly."""

import asyncio
import time
from contextlib import suppress
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.executors import launch_plan, registry
from broker.messages import index_ranges
from broker.messages.states import Refusal
from broker.placement.ranking import Candidate, Placer, SiteLoad
from broker.spool import launch
from tests.unit.placement import large, listings

# In seconds of this process's own CPU time. The slowest case takes a fraction of it.
LIMIT = 3
PBS = "-J |-t |-q |-N |-o |-v |-W |-a |-l |-l select=|-l select=1:ncpus=|-l select=2:mem=|-l select=1:ngpus="
PBS += "|-l nodes=|-l nodes=2:ppn=|-l nodes=1:gpus=|-l procs=|-l ncpus=|-l mem=|-l walltime=|-l place="
SLURM = "array gres gpus gpus-per-task gpus-per-node nodes ntasks ntasks-per-node cpus-per-task mem time tmp"
SLURM += " mem-per-cpu mem-per-gpu nodelist exclude partition constraint prefer licenses output job-name qos"
SGE = "-t |-tc |-pe smp |-pe mpi |-pe |-q |-soft -q |-l |-l h_vmem=|-l h_rt=|-l gpu=|-l hostname=|-o |-v "
OPTIONS = {
    "slurm": [*(f"--{name}=" for name in SLURM.split()), "--gres=gpu:", "-"],
    "sge": SGE.split("|"),
    "pbs": PBS.split("|"),
    "torque": PBS.split("|"),
}
PIECES = [
    *("0", "1", "2", "-1", "99999", "9" * 18, "9" * 400, "9" * 5000, "²", "٣", "1.5", "1e999", "nan", "inf"),
    *("0-99997,99999", "1-99999:2", "n[0-999999999]", "1:ncpus=1+", "a,", "gb", "G", "gpu", "batch", "é"),
    *",:-+=%[](){}*|&@\\\"' $#",
]
REPEATS = st.sampled_from([1, 1, 1, 1, 2, 300, 4000])
VALUES = st.lists(st.tuples(st.sampled_from(PIECES), REPEATS), min_size=1, max_size=3).map(
    lambda pieces: "".join((piece * times)[:60_000] for piece, times in pieces)
)
FIELDS = st.sampled_from([{}, {"nodes": 2}, {"tasks": 3}, {"memory": "1G", "gpus": 1}, {"cpus_per_task": 2}])


@cache
def cluster(scheduler):
    settings = large.SETTINGS.get(scheduler, {})
    inventory = asyncio.run(large.parse(scheduler, large.answers(scheduler, 40)), debug=False)
    for queue in inventory.queues:
        queue.nodes = None
    return listings.survey(scheduler, **settings), inventory


def place(scheduler, lines, **resources):
    """Everything that the broker does with a job before it reaches the cluster."""
    reader, inventory = cluster(scheduler)
    plugin = registry.scheduler(scheduler)
    job = listings.job(*(f"{plugin.directive_prefix} {line}" for line in lines), resources=resources)
    executor = plugin.executor(listings.config.Cluster(scheduler=scheduler, host="login"))
    began = time.process_time()
    with suppress(Refusal):
        requirements = reader.requirements(job, inventory)
        Placer().place(
            1, [Candidate(cluster="a", site="a", load=SiteLoad(inventory), requirements=requirements)]
        )
        launch.launch_file(launch_plan.trial(executor, job), executor.job_shell, 1)
    assert time.process_time() - began < LIMIT


@pytest.mark.parametrize("scheduler", OPTIONS)
@settings(max_examples=100)
@given(st.data())
def test_any_directives_give_a_plan_or_a_refusal_quickly(scheduler, data):
    lines = []
    for _ in range(data.draw(st.integers(1, 3))):
        line = data.draw(st.sampled_from(OPTIONS[scheduler])) + data.draw(VALUES)
        lines += [line] * min(data.draw(REPEATS), 1 + 120_000 // (len(line) + 9))

    place(scheduler, lines, **data.draw(FIELDS))


@pytest.mark.parametrize(
    ("scheduler", "lines"),
    [
        ("slurm", ["--array=0-99997,99999"] * 4000),
        ("slurm", ["--gres=gpu:" + "9" * 400]),
        ("slurm", ["--exclude=" + "[" * 16_000]),
        ("slurm", ["--nodelist=" + "n" * 16_000 + "[0-999999]"]),
        ("slurm", ["--exclude=n[0-999999]", "--partition=" + ",".join(map(str, range(3000)))]),
        ("sge", ["-t 1-99997:2,99999"] * 3000),
        ("pbs", ["-l select=" + "1:ncpus=1+" * 1500 + "1"]),
        ("torque", ["-t " + "0-99997," * 12_000 + "99999"]),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0][:20],
)
def test_directives_that_are_costly_to_count_out_are_quick(scheduler, lines):
    place(scheduler, lines)


@pytest.mark.parametrize("scheduler", ["pbs", "torque"])
def test_counts_of_nodes_that_add_up_to_zero_do_no_harm(scheduler):
    place(scheduler, ["-l nodes=1+-1"], tasks=3)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30), st.integers(1, 4)), min_size=1))
def test_a_list_of_ranges_gives_each_index_once_in_order(parts):
    text = ",".join(f"{first}-{first + more}:{step}" for first, more, step in parts)
    expected = {index for first, more, step in parts for index in range(first, first + more + 1, step)}

    assert list(index_ranges.expand(text, 10_000)) == sorted(expected)
    assert index_ranges.expand(text, len(expected) - 1) is None
