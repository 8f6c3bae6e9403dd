"""How a request and its `#SBATCH` lines become one sbatch command."""

import random
import time

import msgspec
import pytest

from broker.executors.slurm import indexes
from broker.executors.slurm.sbatch import options
from broker.messages.states import Refusal
from tests.unit.executors.recorder import FOLDER, executor, plan

SLURM = executor("slurm")


def planned(*directives, **fields):
    return plan(SLURM, "".join(f"#SBATCH {line}\n" for line in directives) + "true\n", **fields)


def header(*directives, **fields):
    return [line.removeprefix("#SBATCH ") for line in planned(*directives, **fields).submission.header]


@pytest.mark.parametrize(
    "spelling", ["-p short", "-pshort", "--partition short", "--part=short", "-p 'short' # why"]
)
def test_each_spelling_of_a_directive_loses_to_the_request(spelling):
    assert header(spelling) == ["--partition=short"]
    assert header(spelling, queue="batch") == []


def test_only_leading_directives_count():
    script = "\ufeff#!/bin/sh\r\n\r\n#SBATCH -c 2\r\n##SBATCH -c 3\r\ncat <<E\r\n#SBATCH --wrap=x\r\nE\r\n"
    assert plan(SLURM, script).submission.header == ["#SBATCH --cpus-per-task=2"]


def test_directives_that_would_break_the_reply_are_dropped():
    assert header("--wait", "-Q", "-WvQ -c 2", "--parsable") == ["--cpus-per-task=2"]


def test_options_of_a_sites_plugins_and_burst_buffers_pass():
    script = "#SBATCH --site-option 7\n#DW jobdw capacity=1GB\ntrue"
    assert plan(SLURM, script).submission.header == ["#SBATCH --site-option 7", "#DW jobdw capacity=1GB"]


@pytest.mark.parametrize(
    ("directive", "code", "words"),
    [
        ("--test-only", "unsupported", "--test-only"),
        ("--test", "unsupported", "--test-only"),
        ("--wrap=true", "unsupported", "--wrap"),
        ("-M other", "unsupported", "job.cluster"),
        ("--uid=0", "unsupported", "--uid"),
        ("-o %b.out", "unsupported", "%b"),
        ("-J my job", "invalid", "quote a value"),
        ("-J 'open", "invalid", "unmatched quote"),
        ("--time", "invalid", "needs a value"),
        ("--me=1G", "invalid", "ambiguous"),
        ("--array=9-1", "invalid", "ascending"),
        ("--array=0-2000000000", "invalid", "at most 100,000"),
    ],
)
def test_a_directive_is_refused_by_name(directive, code, words):
    with pytest.raises(Refusal, match=words) as raised:
        planned(directive)
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("directives", "fields", "left"),
    [
        (["--mem-per-cpu=1G", "-c 2"], {"resources": {"memory": "1G"}}, ["--cpus-per-task=2"]),
        (["--oversubscribe"], {"exclusive": True}, []),
        (["--requeue"], {"requeue": False}, []),
        (["-n 64"], {"resources": {"nodes": 2, "tasks_per_node": 2}}, []),
        (["-n 1"], {"resources": {"nodes": 2}}, []),
        (["-n 4"], {"resources": {"nodes": 2}}, ["--ntasks=4"]),
        (["--gpus=2", "--mem-per-gpu=1G"], {"resources": {"gpus": 0}}, []),
    ],
)
def test_a_field_also_beats_the_directives_that_would_clash_with_it(directives, fields, left):
    assert header(*directives, **fields) == left


def test_a_gpu_count_keeps_the_scripts_type_and_other_resources():
    argv = planned("--gres=gpu:a100:1,craynetwork:2", resources={"gpus": 4}).submission.argv
    assert "--gres=craynetwork:2,gpu:a100:4" in argv


def test_an_array_is_never_spelled_longer_than_in_the_script():
    found = planned("--array=[0-9999:5,1-9999:7]%4").submission
    assert "--array=0-9999:5,1-9999:7%4" in found.argv and found.header == []
    assert "--array=1-4" in planned("--array=1,2,3,4").submission.argv
    assert "--array=10-20" in planned("--array=1", array={"start": 10, "end": 20}).submission.argv


def test_an_array_that_is_too_long_for_slurm_is_counted_from_zero():
    uneven = [10_000 + 3 * number + number % 2 for number in range(682)]
    listed = ",".join(map(str, uneven))
    assert f"--array={listed}%1000" in planned(f"--array={listed}%1000").submission.argv
    plan = planned(f"--array={listed}%10000")
    assert "--array=0-681%10000" in plan.submission.argv
    assert [plan.submission.numbering.index(native) for native in range(682)] == uneven
    assert plan.variables["SLURM_ARRAY_TASK_MAX"] == str(uneven[-1])


def test_the_broker_takes_over_names_paths_holds_and_arrays():
    found = planned("-J 'my job' -H -D sub -a 1,3,5%2", "-o logs/%x.%A_%3a.%%{}.out")
    assert found.submission.header == []
    assert {"--job-name=my job", "--hold", "--array=1-5:2%2"} <= set(found.submission.argv)
    assert found.paths.stdout == found.paths.stderr
    assert found.paths.stdout.format(array_id=7, index=3) == f"{FOLDER}/sub/logs/my job.7_003.%{{}}.out"
    assert "--hold" not in planned("-H", hold=False).submission.argv


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"resources": {"memory": "1G"}, "slurm": {"memory_per_cpu": "1G"}}, "not both"),
        ({"resources": {"gpus": 1}, "slurm": {"gres": {"gpu:a100": 1}}}, "not both"),
        ({"priority": -1, "slurm": {"nice": 1}}, "not both"),
        ({"slurm": {"gpu_type": "a100"}}, "needs `job.resources.gpus`"),
        ({"resources": {"nodes": 3, "tasks": 2}}, "job.resources.tasks"),
        ({"resources": {"cpus_per_task": 65537}}, "at most 65533"),
        ({"slurm": {"comment": "界" * 400}}, "job.slurm.comment"),
    ],
)
def test_what_slurm_would_silently_change_is_refused(fields, words):
    with pytest.raises(Refusal, match=words):
        planned(**fields)


@pytest.mark.parametrize(
    "section",
    [{"nodelist": "/etc/hosts"}, {"constraint": "-a"}, {"network": ["a,b"]}, {"licenses": {"a:1,b": 1}}],
)
def test_a_value_cannot_name_a_file_or_add_items(section):
    with pytest.raises(msgspec.ValidationError):
        planned(slurm=section)


def test_user_text_is_only_ever_a_flags_value():
    text = "--wrap=x $(y)"
    found = planned(name=text, queue=text, account=text, env={"SECRET": "hunter2"}, args=["hunter2"])
    assert [word for word in found.submission.argv if text in word] == [
        f"--{flag}={text}" for flag in ("partition", "account", "job-name")
    ]
    assert "hunter2" not in repr(found.submission)


def test_any_word_survives_quoting():
    chance = random.Random(1)
    for _ in range(2000):
        words = ["".join(chance.choices("a \t\"'\\#=$é", k=chance.randint(1, 6))) for _ in range(3)]
        assert list(options.words(" ".join(map(options.quote, words)))) == words


def test_any_indexes_survive_spelling():
    chance = random.Random(1)
    for _ in range(1000):
        chosen = sorted(chance.sample(range(24), chance.randint(1, 20)))
        for steps in (True, False):
            assert list(indexes.parse(indexes.spell(chosen, steps=steps)).values) == chosen


@pytest.mark.parametrize("filler", ["\n", " ", "#\n", "#SBATCH -c 1\n"])
def test_the_longest_scripts_are_read_or_refused_quickly(filler):
    began = time.process_time()
    try:
        assert SLURM.directives(filler * (2**22 // len(filler)) + "true").options == []
    except Refusal as refusal:
        assert "256 KiB" in refusal.message
    assert time.process_time() - began < 2
