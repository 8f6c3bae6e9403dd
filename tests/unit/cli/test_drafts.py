"""From what is typed to the jobs that would be sent."""

import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from broker import After, Array, Input, Job, Output, Resources
from broker.cli.arguments import drafts, local_files, values
from broker.cli.arguments.flags import FileFlags, JobFlags, ResourceFlags
from broker.cli.arguments.options import UsageError

SCRIPT = "#!/bin/bash\necho größe\n"
LINES = [{"job_id": f"j{n}", "job": {"script": SCRIPT, "labels": {"n": f"a\u2028{n}"}}} for n in (1, 2)]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(files, fields=None):
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return drafts.read([Path(name) for name in files], fields or {}, "run")[0]


def test_options_become_the_fields_of_the_job(monkeypatch):
    monkeypatch.setenv("TOKEN", "a=b,c")
    Path("data/mesh").mkdir(parents=True)
    Path("data/mesh/tool").write_bytes(b"\xff\r\n")
    Path("data/mesh/tool").chmod(0o755)
    job = JobFlags(
        env=("TOKEN", "EMPTY=", "SUM=1+1=2"),
        array="0-9:3%2",
        after=("a,b:FAILED",),
        priority=0,
        requeue=False,
        set=("slurm.constraint=[a*1&b*2]", 'mail={"to": "a@example.org", "on": ["end"]}'),
    )
    files = FileFlags(input=(Path("data/mesh/"),), fetch=("s:d=1/x/", "in.nc=s:a/b:c"), output=("s:out/*",))
    fields = job.fields() | files.fields() | ResourceFlags(memory="8gb", gpus=0, walltime="90m").fields()
    made = read({"a.sh": SCRIPT}, fields)["run"]
    assert made.env == {"TOKEN": "a=b,c", "EMPTY": "", "SUM": "1+1=2"}
    assert made.array == Array(start=0, end=9, step=3, max_running=2)
    assert made.after == [After(job_id="a"), After(job_id="b", on="failed")]
    assert (made.priority, made.requeue, made.hold) == (0, False, None)
    assert (made.slurm.constraint, made.mail.on) == ("[a*1&b*2]", ["end"])
    assert made.resources == Resources(memory="8G", gpus=0, walltime="01:30:00")
    assert made.inputs == [
        Input(path="mesh/tool", base64="/w0K", executable=True),
        Input(path="x/", store="s", key="d=1/x/"),
        Input(path="in.nc", store="s", key="a/b:c"),
    ]
    assert made.outputs == [Output(store="s", glob="out/*")]


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_script_saved_on_another_system_is_the_same_job(line_end):
    assert read({"a.sh": "\ufeff" + SCRIPT.replace("\n", line_end)}) == {"run": Job(script=SCRIPT)}


def test_several_scripts_get_distinct_ids_that_a_repeat_would_get_too():
    assert list(read({"a/go.sh": "true", "b/go.sh": "false", "my job (2).sh": "true"})) == [
        "run-go",
        "run-go_2",
        "run-my-job-2",
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("jobs.jsonl", "\n".join(json.dumps(line, ensure_ascii=False) for line in LINES)),
        ("JOBS.JSONL", "\ufeff\r\n" + "\r\n\r\n".join(map(json.dumps, LINES)) + "\r\n"),
        ("jobs.json", json.dumps(LINES, indent=2)),
        ("jobs.txt", "\n".join(json.dumps({"type": "submit", **line}, indent=2) for line in LINES)),
    ],
)
def test_requests_are_read_however_they_were_saved(name, text):
    assert read({name: text}) == {line["job_id"]: Job(**line["job"]) for line in LINES}


def test_options_win_over_a_line_and_keep_the_rest_of_it():
    job = {"script": "true", "labels": {"a": "1"}, "resources": {"nodes": 2, "memory": "1G"}, "args": ["x"]}
    fields = JobFlags(label=("b=2",), arg=("y",)).fields() | ResourceFlags(memory="2G").fields()
    assert read({"a.jsonl": json.dumps({"job_id": "j", "job": job})}, fields)["j"] == Job(
        script="true", labels={"a": "1", "b": "2"}, resources=Resources(nodes=2, memory="2G"), args=["y"]
    )


GOOD = '{"job_id": "a", "job": {"script": "true"}}\n\n'


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jsonl": GOOD + '{"job_id": "b", "job": {"scrip": "x"}}'}, "a.jsonl:3: Object contains unknown"),
        ({"a.jsonl": GOOD + '{"job_id": "b", "job": {"script": "x"}'}, "a.jsonl:3: this is not JSON"),
        ({"a.jsonl": GOOD + '{"job_id": "a", "job": {"script": "x"}}'}, "a.jsonl:3: another job here"),
        ({"a.jsonl": GOOD + '{"job_id": "b", "job_id": "c"}'}, "a.jsonl:3: 'job_id' is given twice"),
        ({"a.jsonl": '{"script": "true"}'}, "a.jsonl:1: a line looks like"),
        ({"a.jsonl": '{"job_id": "a", "job": {"script": "\\ud800"}}'}, "not UTF-8"),
        ({"a.jsonl": "[" * 100_000}, "a.jsonl:1: maximum recursion"),
        ({"a.jsonl": '{"job_id": "a", "job": {"script": "x", "priority": NaN}}'}, "a.jsonl:1: NaN is not"),
        ({"a.jsonl": "\n"}, "there is no job in it"),
        ({"a.sh": " \n"}, "`script` is empty"),
        ({"a.sh": SCRIPT.encode("latin-1")}, "a.sh:2: this is not UTF-8"),
        ({"a.sh": SCRIPT.encode("utf-16")}, "a.sh:1: this is not UTF-8"),
        ({"a.sh": "#" * (4 * 1024**2 + 1)}, "over the limit of 4 MiB"),
        ({"a.sh": SCRIPT, "data.txt": "1 2 3"}, "give each argument with --arg"),
    ],
)
def test_a_bad_file_is_told_with_its_place(files, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(files)


def test_inputs_that_would_surprise_are_refused():
    for folder in ("a", "b"):
        Path(folder).mkdir()
        Path(folder, "same").touch()
    Path("b/link").symlink_to("../a/same")
    with Path("huge").open("wb") as huge:
        huge.truncate(2**30)
    for names, message in (("a/same b/same", "both become"), ("b", "only plain"), ("huge", "at most 8 MiB")):
        with pytest.raises(UsageError, match=message):
            FileFlags(input=tuple(map(Path, names.split()))).fields()


def test_an_empty_shell_variable_never_widens_a_command():
    for attempt in (JobFlags(after=("",)).fields, lambda: values.indexes([""]), lambda: values.states([""])):
        with pytest.raises(UsageError):
            attempt()


def test_indexes_and_times_are_read_as_people_type_them():
    assert values.indexes(["7-9, 3", "0-4:4"]) == [0, 3, 4, 7, 8, 9]
    assert values.moment("--since", "2027-01-05t10:00+02:00") == datetime(2027, 1, 5, 8, tzinfo=UTC)
    assert abs(datetime.now(UTC) - values.moment("--since", "2H") - timedelta(hours=2)).total_seconds() < 5
    for ambiguous in ("09:30:00", "01/02/2027", "01-05", "5"):
        with pytest.raises(UsageError, match="--since takes"):
            values.moment("--since", ambiguous)
    for wrong in ("9-7", "0-2000000000", "1-5:0"):
        with pytest.raises(UsageError, match="--index takes"):
            values.indexes([wrong])


@pytest.mark.parametrize(("name", "shown"), [("a\nb", "a%0Ab"), ("caf\udce9", "caf%E9")])
def test_a_local_name_that_no_request_can_hold_is_refused(tmp_path, name, shown):
    (tmp_path / name).touch()

    with pytest.raises(UsageError, match=shown):
        list(local_files.inputs([tmp_path]))
