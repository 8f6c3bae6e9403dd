"""How a request and its `#$` lines become one qsub command."""

import time

import pytest

from broker.executors.sge.settings import GridEngineNames
from broker.messages.states import Refusal
from tests.unit.executors.recorder import FOLDER, SITE_NAMES, TAG, executor, plan

SGE = executor("sge")


def planned(*directives, names=SITE_NAMES, **fields):
    return plan(executor("sge", names), "".join(f"#$ {line}\n" for line in directives) + "true\n", **fields)


def command(*directives, **fields):
    return " ".join(planned(*directives, **fields).submission.argv) + " "


def test_only_leading_directives_count_and_qsub_reads_none_itself():
    script = (
        "\ufeff#!/bin/sh\r\n#$ some comment\r\n#$HOME/x\r\n#$ -P one\r\ncat <<E\r\n#$ -t 1-9 -P two\r\nE\r\n"
    )
    found = plan(SGE, script)
    argv = found.submission.argv
    assert argv[:3] == ["qsub", "-P", "one"]
    assert "two" not in argv and found.spec.array is None and found.submission.header == []


def test_fields_win_and_resource_lists_merge():
    text = command(
        "-l h_rt=10,lic=1 -q a.q -A one -sync y",
        "-soft -l arch=x",
        queue="b.q",
        account="two",
        resources={"walltime": "25h"},
    )
    assert text.endswith("-hard -l h_rt=25:00:00,lic=1 -q b.q -soft -l arch=x ")
    assert "-A two " in text and "one" not in text and "-sync" not in text


@pytest.mark.parametrize(
    ("resources", "environment", "requests"),
    [
        ({"memory": "1G"}, None, "h_vmem=1024M"),
        ({"cpus_per_task": 4, "memory": "1G", "gpus": 1}, "smp 4", "h_vmem=256M,gpu=0.25"),
        ({"cpus_per_task": 3, "memory": "1G", "gpus": 1}, "smp 3", "h_vmem=342M,gpu=0.333333"),
        ({"nodes": 2, "tasks_per_node": 2, "cpus_per_task": 2, "memory": "1G"}, "mpi 8", "h_vmem=256M"),
        ({"nodes": 2, "max_nodes": 4, "tasks_per_node": 2}, "mpi 4-8", None),
        ({"tasks": 6}, "mpi 6", None),
        ({"tasks": 4, "memory": "1G"}, "smp 4", "h_vmem=256M"),
    ],
)
def test_resources_become_slots_and_amounts_per_slot(resources, environment, requests):
    text = command(resources=resources)
    assert f"-pe {environment} " in text if environment else "-pe" not in text
    assert f"-l {requests} " in text if requests else " -l " not in text


def test_a_sites_own_names_for_resources_are_used():
    names = GridEngineNames(
        multi_node_environment="mpi-{slots_per_node}",
        memory_resource="m_mem_free",
        gpu_resource="ngpus",
        gpus_per="host",
        exclusive_resource="excl",
    )
    text = command(
        names=names, exclusive=True, resources={"nodes": 2, "tasks_per_node": 4, "memory": "4G", "gpus": 2}
    )
    assert "-pe mpi-4 8 " in text and "-l m_mem_free=1024M,ngpus=2,excl=true " in text


def test_memory_is_divided_among_the_scripts_own_slots():
    text = command("-pe smp 4", resources={"memory": "1G"})
    assert "-pe smp 4 " in text and "h_vmem=256M" in text
    with pytest.raises(Refusal, match=r"add `resources\.nodes`"):
        command("-pe orte 4", resources={"memory": "1G"})


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"qos": "high"}, "job.qos"),
        ({"exclusive": True}, "job.exclusive"),
        ({"reservation": "maintenance"}, "job.reservation"),
        ({"account": "two words"}, "job.account"),
        ({"resources": {"gpus": 1}}, "job.resources.gpus"),
        ({"resources": {"nodes": 2}}, "job.resources.nodes"),
        ({"resources": {"tasks_per_core": 1}}, "job.resources.tasks_per_core"),
        ({"resources": {"tasks_per_socket": 1}}, "job.resources.tasks_per_socket"),
    ],
)
def test_what_the_site_cannot_do_is_unsupported_by_name(fields, named):
    with pytest.raises(Refusal, match=f"`{named}`") as raised:
        planned(names=GridEngineNames(), **fields)
    assert raised.value.code == "unsupported"


@pytest.mark.parametrize(
    ("directive", "code"),
    [
        *(
            (each, "unsupported")
            for each in (
                "-verify",
                "-w v",
                "-b y",
                "-now y",
                "-@ file",
                "-hold_jid name",
                "-S /bin/csh@node1",
            )
        ),
        *(
            (each, "invalid")
            for each in ("-N", "-N two words", "-N 'open", "-t 9-1", "-t 1,2,9", "-j maybe", "-t 1-999999")
        ),
    ],
)
def test_a_directive_is_refused_by_name(directive, code):
    with pytest.raises(Refusal, match=f"`#\\$ {directive.split()[0]}") as raised:
        planned(directive)
    assert raised.value.code == code


def test_the_broker_takes_over_names_paths_variables_and_arrays():
    found = planned("-N first -cwd -j y -o $HOME/$JOB_NAME.$TASK_ID", "-t 2-6:2 -tc 2 -v A=1,B='x y'")
    assert found.paths.workdir == FOLDER
    assert found.paths.stdout == found.paths.stderr == "/home/me/first.{index}"
    assert found.spec.directives.env == {"A": "1", "B": "x y"}
    assert "-t 2-6:2 -tc 2" in " ".join(found.submission.argv)


def test_words_that_a_wrapper_would_split_or_expand_become_directives():
    found = SGE.for_wrappers(planned("-pe mp* 4 -ac 'a=b c'", "-soft -l arch=lx*", queue="a*").submission)
    assert sorted(found.header) == [
        '#$ -hard -ac "a=b c"',
        "#$ -hard -pe mp* 4",
        '#$ -hard -q "a*"',
        '#$ -soft -l "arch=lx*"',
    ]
    assert not [word for word in found.argv if "*" in word or " " in word]


def test_any_name_becomes_one_that_qsub_takes():
    assert f"-N {TAG}.1_a_b_c__ " in command(name="1 a/b:c世\n")


def test_sections_for_other_schedulers_are_ignored():
    assert command(slurm={"constraint": "fast"}) == command()


@pytest.mark.parametrize("filler", ["\n", " ", "#\n", "#$ -cwd\n"])
def test_the_longest_scripts_are_read_or_refused_quickly(filler):
    began = time.process_time()
    try:
        assert SGE.directives(filler * (2**22 // len(filler)) + "true").options == []
    except Refusal as refusal:
        assert "64 KiB" in refusal.message
    assert time.process_time() - began < 2
