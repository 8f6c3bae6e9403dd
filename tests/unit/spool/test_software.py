"""What the launch file does for items, prologues and result values, under the real wrapper."""

import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker import config
from broker.cli.arguments import items
from broker.cli.arguments.options import UsageError
from broker.executors import launch_plan, registry
from broker.jobs import values
from broker.jobs.model import Outcome
from broker.messages.job import Array, Item, Job
from broker.messages.software import Container
from broker.messages.states import Refusal, State
from tests.unit.spool.test_wrapper import SHELLS, run, text


def executor(scheduler="slurm", **table):
    table = {"scheduler": scheduler, "host": "unused", **table}
    return registry.executor_for(config.parse({"clusters": {"a": table}}).clusters["a"])


@pytest.mark.parametrize(("shell", "prologue"), [("dash", ""), ("bash", "set -eu; set -- x")])
@settings(max_examples=8)
@given(shared=text, own=text, args=st.lists(text, max_size=2))
def test_an_items_text_stays_text(shell, prologue, shared, own, args):
    script = '#!/bin/sh\nprintf "%s\\0" "$SHARED" "$V" "$UID" "$hb_dir" "$@"'
    env = {"SHARED": f"{shared}\n#3 touch pwned", "V": "job", "IFS": "/", "PATH": "/nowhere", "hb_dir": own}
    array = Array(start=2, items=[Item(args=["other"]), Item(args=args, env={"V": own, "UID": own})])
    job = Job(script=script, env=env, args=[shared], array=array, workdir="work", stdout="out")
    with tempfile.TemporaryDirectory() as directory:
        home = Path(directory)
        assert run(shell, home, job, executor(prologue=prologue), index=3).clean
        printed = (home / "work/out.3").read_bytes().decode().split("\0")[:-1]
        assert printed == [env["SHARED"], own, own, own, shared, *args]
        assert not list(home.rglob("pwned"))


@pytest.mark.parametrize(
    "prologue", ["exit 0", "exec true", "return", "set -e; false; true", "trap - EXIT; false", "("]
)
def test_a_prologue_that_goes_astray_is_never_a_success(tmp_path, prologue):
    end = run("dash", tmp_path, Job(script="touch ran", workdir="work"), executor(prologue=prologue))
    assert end.launch_error
    assert not (tmp_path / "work/ran").exists()


@pytest.mark.parametrize("shell", SHELLS)
def test_a_plain_job_leaves_no_file_for_a_value_or_a_failure(tmp_path, shell):
    assert not run(shell, tmp_path, Job(script="true", workdir="work")).left_file
    names = {file.name for file in (tmp_path / "jobs/uid").iterdir()}
    assert names == {"script.1", "launch.1", "mark", "run", "report.1"}


def test_variables_reach_a_container_through_no_command_line(tmp_path):
    runtime = tmp_path / "runtime"
    # It stands for a runtime that passes no variable on.
    runtime.write_text(
        '#!/bin/sh\necho "$@" >argv; until [ "$1" = /bin/sh ]; do shift; done; exec env -i "$@"'
    )
    runtime.chmod(0o755)
    cluster = executor(
        container={"runtime": "apptainer", "command": str(runtime)}, defaults={"env": {"A": "secret1"}}
    )
    job = {
        "script": '#!/bin/sh\necho "$A $B $C" >seen',
        "env": {"B": "secret2"},
        "array": {"items": [{"env": {"C": "secret3"}}]},
        "container": {"image": "a.sif", "mounts": ["data:/data:ro"]},
        "resources": {"gpus": 1},
        "workdir": "work",
    }

    assert run("bash", tmp_path, msgspec.convert(job, Job), cluster, index=0).clean

    assert (tmp_path / "work/seen").read_text() == "secret1 secret2 secret3\n"
    argv = (tmp_path / "work/argv").read_text()
    assert "secret" not in argv
    assert f"exec --nv --bind {tmp_path}/work/data:/data:ro," in argv


@pytest.mark.parametrize(
    ("scheduler", "directive"),
    [("slurm", "#SBATCH -A own"), ("sge", "#$ -A own"), ("pbs", "#PBS -A own"), ("torque", "#PBS -A own")],
)
def test_a_default_yields_to_the_request_and_to_directives(scheduler, directive):
    cluster = executor(scheduler, defaults={"account": "usual", "queue": "long"})

    def command(**fields):
        submission = launch_plan.trial(cluster, Job(**{"script": "true"} | fields)).submission
        return " ".join([*submission.argv, *submission.header])

    assert "usual" in command()
    for chosen in (command(account="own"), command(script=f"{directive}\ntrue")):
        assert ("own" in chosen, "usual" in chosen, "long" in chosen) == (True, False, True)


def test_a_login_adds_to_its_clusters_settings():
    cluster = {"scheduler": "sge", "host": "h", "prologue": "a", "tenants_trust_each_other": True}
    cluster["defaults"] = {"account": "core", "queue": "q", "env": {"A": "1", "B": "1"}}
    login = {"user": "u", "prologue": "b", "defaults": {"account": "own", "env": {"B": "2"}}}

    def parse(**logins):
        tenants = {
            name: {"amqp_users": [], "clusters": ["c"], "logins": {"c": one}} for name, one in logins.items()
        }
        return config.parse({"clusters": {"c": cluster}, "tenants": tenants})

    merged = parse(x=login).site("x", "c").settings
    assert merged.defaults == config.Defaults(account="own", queue="q", env={"A": "1", "B": "2"})
    assert merged.prologues == ["a", "b"]
    with pytest.raises(config.ConfigError, match="share this login"):
        parse(x=login, y={"user": "u"})
    with pytest.raises(config.ConfigError, match=r"clusters\.c\.defaults.*qos"):
        registry.check_settings(parse(x={"user": "u", "defaults": {"qos": "high"}}))


@pytest.mark.parametrize(
    ("runtime", "fields", "cause"),
    [
        ("podman", {"container": Container(image="a.sif")}, "kind of image"),
        ("pyxis", {"container": Container(image="oras://host/a")}, "kind of image"),
        ("apptainer", {"container": Container(image="a.sif"), "workdir": "a,/etc"}, "cannot be mounted"),
    ],
)
def test_what_a_runtime_cannot_do_is_refused(runtime, fields, cause):
    with pytest.raises(Refusal, match=cause):
        launch_plan.validate(executor(container={"runtime": runtime}), Job(script="true", **fields))


@pytest.mark.parametrize(
    ("data", "result", "error"),
    [
        (b'\xef\xbb\xbf{"a": [0, false]}\r\n', '{"a":[0,false]}', ""),
        (b'"' + b"x" * 65534 + b'"', '"' + "x" * 65534 + '"', ""),
        (b'"' + b"x" * 65535 + b'"', None, "over the limit"),
        (b'{"a": NaN}', None, "not JSON"),
        (b'"\xff"', None, "not JSON"),
        (b"[" * 32 + b"]" * 32, "[" * 32 + "]" * 32, ""),
        (b"[" * 33 + b"]" * 33, None, "nested"),
        (b"[" * 30_000, None, "not JSON"),
        (b"1" * 30, None, "64 bits"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_value_is_returned_or_explained(data, result, error):
    outcome = values.with_result(Outcome(State.COMPLETED, 0), data)
    assert (outcome.state, outcome.result, bool(outcome.result_error)) == (
        State.COMPLETED,
        result,
        bool(error),
    )
    assert error in (outcome.result_error or "")


def test_some_tasks_of_an_array_keep_their_items():
    array = Array(indexes=[7, 1, 4], items=[Item(args=[word]) for word in ("seven", "one", "four")])
    assert array.only([7, 4]).items_by_index() == {4: Item(args=["four"]), 7: Item(args=["seven"])}
    with pytest.raises(ValueError, match="1 `items` for 3 indexes"):
        Array(end=2, items=[Item()])


def test_items_are_read_as_a_spreadsheet_saves_them(tmp_path):
    (table := tmp_path / "points.CSV").write_bytes(b'\xef\xbb\xbfRATE, NOTE\r\n0.1,"a, b"\r\n,\r\n')
    assert items.read(table) == [{"env": {"RATE": "0.1", "NOTE": "a, b"}}]
    table.write_text("A,B\n1\n")
    with pytest.raises(UsageError, match="line 2 has 1 columns"):
        items.read(table)
