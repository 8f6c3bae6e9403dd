"""The commands as a person or a script uses them, against a real worker."""

import asyncio
import csv
import io
import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.support import GATE, Rig, until
from tests.support.commands import command, process

LATER = ("--start-at", "2100-01-01T00:00:00Z")


@pytest.fixture(scope="module")
async def site(servers):
    async with Rig(servers, "slurm") as rig:
        yield rig


@pytest.fixture
def cli(site):
    return lambda *words: command(site.config_file, *map(str, words))


@pytest.fixture
def script(tmp_path):
    def write(text, name="job.sh"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


class Terminal:
    """A command on a pseudo-terminal."""

    def __init__(self, site, *words):
        self._ours, theirs = pty.openpty()
        os.set_blocking(self._ours, False)
        argv = [sys.executable, "-m", "broker.cli", "--config", str(site.config_file), *map(str, words)]
        env = os.environ | {"TERM": "xterm-256color", "COLUMNS": "140", "LINES": "40"}
        # A test run in the background has SIGINT ignored, and would pass that on.
        argv = ["env", "--default-signal=INT", *argv]
        self.process = subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, env=env)
        os.close(theirs)
        self._shown = b""

    @property
    def shown(self):
        with suppress(OSError):
            while data := os.read(self._ours, 65536):
                self._shown += data
        return self._shown.decode(errors="replace")

    def type(self, keys):
        os.write(self._ours, keys.encode())

    async def exited(self):
        await until(lambda: self.shown and self.process.poll() is not None, "the command to exit")
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


async def test_submit_shows_the_output_and_exits_with_the_jobs_code(cli, script):
    file = script('cat in.txt; echo "$1 $A"; echo broken >&2; exit 7')
    given = ("--input", script("fed\n", "in.txt"), "--arg", "--help", "--env", "A=1,2")
    done = await cli("submit", file, "--id", "seven", "--follow", *given)
    assert (done.status, done.out) == (7, "fed\n--help 1,2\n")
    assert "broken" in done.err

    assert (await cli("wait", "seven")).status == 7
    assert (await cli("logs", "seven", "-n", "1")).out == "--help 1,2\n"
    assert (await cli("logs", "seven", "--stderr", "-f")).out == "broken\n"
    (job,) = (await cli("status", "seven", "--json")).lines
    assert (job["state"], job["exit_code"], job["stderr_tail"].strip()) == ("failed", 7, "broken")
    assert "broken" in (await cli("status", "seven")).out
    (history,) = (await cli("history", "seven", "--json")).lines
    assert [event["state"] for event in history] == ["accepted", "staging", "queued", "running", "failed"]


async def test_many_jobs_are_submitted_awaited_listed_and_summed(cli, script):
    lines = [{"job_id": f"line-{n}", "job": {"script": f"exit {n}"}} for n in range(3)]
    file = script("".join(json.dumps(line) + "\n" for line in lines), "jobs.jsonl")
    for _ in range(2):
        assert (await cli("submit", file, "--label", "set==1+1")).out == "line-0\nline-1\nline-2\n"
    waited = await cli("wait", "--label", "set==1+1", "--json")
    assert waited.status in (1, 2)
    assert {job["job_id"]: job["exit_code"] for job in waited.lines} == {f"line-{n}": n for n in range(3)}

    table = (await cli("list", "--label", "set==1+1", "--state", "FAILED")).out.splitlines()
    assert sorted(row.split()[0] for row in table) == ["JOB", "line-1", "line-2"]

    async def summed():
        sheet = (await cli("usage", "--by", "label:set", "--label", "set==1+1", "--csv")).out
        return [row[:2] for row in csv.reader(io.StringIO(sheet))][1:] == [["'=1+1", "3"]]

    await until(summed, "the usage of all three", interval=0.5)


async def test_sbatch_habits_work_and_the_logs_of_several_jobs_have_headings(site, cli):
    habits = ["-p", "batch", "--mem", "200", "--time", "5", "-J", "NA12878.chr1", "--label", "kind=habit"]
    for job_id in ("habit-a", "habit-b"):
        done = await cli("submit", "--wrap", "echo $HPC_JOB_ID", "--id", job_id, *habits)
        assert done.out == f"{job_id}\n"
    assert (await cli("wait", "habit-a", "habit-b")).status == 0
    job = await site.client.get("habit-a")
    assert (job.name, job.record.queue) == ("NA12878.chr1", "batch")
    assert (job.record.memory_bytes, job.record.walltime_seconds) == (200 * 1024**2, 300)
    assert (await cli("list", "--label", "kind=habit", "-q")).out == "habit-b\nhabit-a\n"
    assert (await cli("list", "--name", "NA12878.chr1", "--ids")).out == "habit-b\nhabit-a\n"
    assert [one["job_id"] for one in (await cli("status", job.native_id, "--json")).lines] == ["habit-a"]

    both = await cli("logs", "habit-a", "absent", "habit-b")
    assert (both.status, both.out) == (1, "==> habit-a <==\nhabit-a\n\n==> habit-b <==\nhabit-b\n")
    followed = (await cli("logs", "habit-a", "habit-b", "-f", "--json")).lines
    assert {piece["job_id"]: piece["text"] for piece in followed} == {
        f"habit-{x}": f"habit-{x}\n" for x in "ab"
    }

    (array,) = (await cli("submit", "--wrap", "true", "--array", "4,8,13", "--wait", "--json")).lines
    assert array["tasks"] == {"completed": 3}
    assert (await cli("status", array["job_id"], "--index", "13")).status == 0
    (found,) = (await cli("status", f"{array['native_id']}_8", "--json")).lines
    assert found["job_id"] == array["job_id"]


async def test_control_commands_tell_what_the_scheduler_made_of_them(site, cli, script):
    await cli("submit", script("true"), "--id", "later", "--label", "kind=later", *LATER)
    await site.events.reaches("later", "queued")
    assert (await cli("hold", "later")).out == "later is held\n"
    assert (await cli("explain", "later")).out.startswith("the job is held")
    assert (await cli("release", "later")).out == "later is queued\n"
    assert (await cli("update", "later", "--walltime", "7m")).out.startswith("later updated")
    refused = await cli("update", "later", "--queue", "nowhere")
    assert refused.status == 1 and "Invalid partition" in refused.err
    assert (await cli("wait", "later", "--timeout", "0.5")).status == 124
    assert (await cli("cancel", "--label", "kind=later", "--wait")).status == 0
    assert (await cli("wait", "later")).status == 1

    await cli("submit", script(f"trap 'exit 12' USR1; echo ready\n{GATE}"), "--id", "signalled")

    async def ready():
        return (await cli("logs", "signalled")).out

    await until(ready, "the trap", interval=0.3)
    assert (await cli("signal", "signalled", "sigusr1")).status == 0
    assert (await cli("wait", "signalled")).status == 12


async def test_clusters_nodes_and_explain_describe_the_cluster(site, cli):
    async def listed():
        return (await site.client.clusters())[0].totals

    await until(listed, "a listing", interval=0.3)
    shown = (await cli("clusters", "--queues")).out
    assert "/192" in shown and "batch" in shown
    assert [row.split()[0] for row in (await cli("nodes", "slurm")).out.splitlines()[1:]] == [
        "n1",
        "n2",
        "n3",
    ]
    verdict = (await cli("explain", "--gpus", "64")).out
    assert "never" in verdict and "needs 64 GPUs per node" in verdict
    assert "JOBS NOW" in (await cli("top", "--once")).out


@pytest.mark.parametrize(
    ("words", "status", "told"),
    [
        ("sbumit", 2, "did you mean `submit`?"),
        ("submit missing.sh", 2, "missing.sh"),
        ("submit SCRIPT --memory lots", 2, "memory"),
        ("submit SCRIPT --walltime 10:00", 2, "schedulers differ"),
        ("submit SCRIPT --cluster nowhere", 1, "nowhere"),
        ("submit SCRIPT --id a.b", 2, "in the job's `name`"),
        ("status a.b", 2, "in the job's `name`"),
        ("wait a.b", 2, "in the job's `name`"),
        ("submit SCRIPT --wrap true", 2, "or --wrap"),
        ("submit SCRIPT --memory 4000", 2, "schedulers differ"),
        ("submit SCRIPT -t 1-10", 2, "--time or --array"),
        ("submit SCRIPT --nosuch", 2, "--nosuch"),
        ("status absent", 1, "there is no job absent"),
        ("wait absent", 1, "there is no job absent"),
        ("logs absent", 1, "there is no job absent"),
        ("nodes nowhere", 1, "it has slurm"),
        ("list --state sleeping", 2, "sleeping"),
        ("list --since yesteryear", 2, "--since"),
        ("usage --by colour", 2, "group"),
        ("signal absent WINK", 2, "WINK"),
        ("cancel", 2, "either job ids, or filters"),
    ],
)
async def test_a_mistake_is_told_in_words(cli, script, words, status, told):
    done = await cli(*words.replace("SCRIPT", str(script("true"))).split())
    assert (done.status, done.out) == (status, "")
    assert told in done.err


async def test_a_broker_that_is_away_has_its_own_status(site):
    done = await process(site.write_config(amqp_url="amqp://me:secret@127.0.0.1:1/"), "list")
    assert done.status == 69
    assert "127.0.0.1:1" in done.err and "secret" not in done.err and "Traceback" not in done.err


async def test_top_and_events_show_changes_as_they_come(site):
    with Terminal(site, "top") as top, Terminal(site, "events", "--since", "1m") as events:
        await until(lambda: "JOBS NOW" in top.shown, "the first screen")
        await site.submit(job_id="newcomer", queue="nowhere")
        await until(lambda: all("rejected" in it.shown.partition("newcomer")[2] for it in (top, events)))
        top.type("q")
        events.process.send_signal(signal.SIGINT)
        assert await asyncio.gather(top.exited(), events.exited()) == [0, 130]
        assert "Traceback" not in top.shown + events.shown


async def test_top_filters_the_jobs_and_shows_the_output_of_the_selected_one(site):
    for word in ("first", "second"):
        await site.run(f"echo the {word} output; echo the {word} error >&2", job_id=f"pick-{word}")
    await site.run("true", job_id="bystander")
    with Terminal(site, "top") as top:
        for keys, expected in (
            ("", "bystander"),
            ("/PICK- completed\n", "(1 of 2)"),
            ("\x1b[B\n", "the first output"),
            ("\t", "the first error"),
        ):
            top.type(keys)
            await until(lambda expected=expected: expected in top.shown, expected)
        top.type("qq")
        assert await top.exited() == 0
        assert "the second output" not in top.shown


async def test_a_wait_has_a_progress_bar_and_interrupting_it_leaves_the_jobs(site, script):
    files = script("true", "quick.sh"), script(GATE, "slow.sh")
    with Terminal(site, "submit", *files, "--id", "two", "--wait") as terminal:
        await until(lambda: "1/2" in terminal.shown.partition("waiting")[2], "half a bar")
        terminal.process.send_signal(signal.SIGINT)
        assert await terminal.exited() == 130
        assert "two-slow goes on" in terminal.shown
    await site.events.reaches("two-slow", "running")
    await site.open_gate("two-slow")
    assert (await site.end("two-slow")).state == "completed"


async def test_bash_completes_commands_and_options(cli):
    source = (await cli("completion", "bash")).out

    def offered(*words):
        call = f"COMP_WORDS=(hpc-broker {' '.join(words)}); COMP_CWORD={len(words)}"
        run = '$(complete -p hpc-broker | sed "s/.*-F //; s/ .*//"); echo "${COMPREPLY[@]}"'
        done = subprocess.run(["bash"], input=f"{source}\n{call}; {run}", capture_output=True, text=True)
        return done.stdout.split()

    assert offered("sub") == ["submit"]
    assert offered("submit", "--wall") == ["--walltime"]
