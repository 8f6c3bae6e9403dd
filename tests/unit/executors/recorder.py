"""Runs an executor against a recording of a real scheduler, or against the scheduler to make one.

A replay fails if the executor sends any command but the recorded one. live.py says how to record again.
"""

import asyncio
import hashlib
import json
import shlex
import socket
import time
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from broker.config import Cluster
from broker.executors import launch_plan, registry
from broker.executors.interface import Accepted, AccountingQuery, CommandResult, Target
from broker.executors.sge.settings import GridEngineNames
from broker.messages.job import Changes, Job
from broker.ssh.environment import LoginInfo

PREFIX = "h-0a1b2c3d-"
TAG = PREFIX + "0" * 16
FOLDER = "/tmp/hpc-broker-recorded"
SITE_NAMES = GridEngineNames(multi_node_environment="mpi", gpu_resource="gpu")


def executor(scheduler, names=SITE_NAMES):
    # With so short an interval, Grid Engine is asked for details at every poll.
    cluster = Cluster(scheduler=scheduler, host="login", poll_interval=1e-9, sections={"sge": asdict(names)})
    made = registry.executor_for(cluster)
    if scheduler == "slurm":
        made.separator = "~0123456789~"
    return made


def plan(executor, script="true", *, tag=TAG, folder=FOLDER, **fields):
    place = launch_plan.JobLocation(
        job_id="job",
        tag=tag,
        folder=folder,
        default_workdir=FOLDER,
        absolute=LoginInfo("me", "/home/me", 0).absolute,
    )
    return launch_plan.plan(executor, msgspec.convert({"script": script, **fields}, Job), place)


def answering(*outputs):
    """A `RunCommand` that gives these outputs in turn. Text stands for a success that printed it."""
    left = [CommandResult(0, each, "") if isinstance(each, str) else each for each in outputs]

    async def run(command):
        return left.pop(0)

    return run


def captured(scheduler, name):
    """Single commands that were run by hand on a real scheduler, by case."""
    cases = json.loads((Path(__file__).parent / scheduler / "recordings" / f"{name}.json").read_text())
    return {
        case: CommandResult(each["status"], each["stdout"], each["stderr"]) for case, each in cases.items()
    }


def by_index(rows):
    return {index: row for row in rows for index in row.indexes or ()}


class Recorder:
    """An executor and the jobs submitted through it. They run their script itself, with no wrapper."""

    shebang = "#!/bin/sh"
    log_dir = ""  # where the scheduler's own output goes, relative to FOLDER

    def __init__(self, scheduler, name, live, version=""):
        self.scheduler, self.name, self.live, self.version = scheduler, name, live, version
        self.executor = executor(scheduler)
        self.profile = ""  # what the login's start-up files do
        self.plans = {}
        self.offers = 0
        self._path = Path(__file__).parent / scheduler / "recordings" / version / f"{name}.json"
        self._steps = [] if live else json.loads(self._path.read_text())
        self.outputs = []
        self.by_hand(f"mkdir -p -m 777 {FOLDER}")

    def finish(self):
        if self.live:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(json.dumps(self._steps, indent=1) + "\n")
        else:
            assert not self._steps, "part of the recording was not played"

    async def run(self, command):
        if self.live:
            self._steps.append(self._record(command))
        step = self._steps[-1] if self.live else self._steps.pop(0)
        assert command == step["command"], "the command has changed, so record again"
        self.outputs.append(CommandResult(step["status"], "\n".join(step["stdout"]), step["stderr"]))
        return self.outputs[-1]

    def _record(self, command):
        preludes = f"{self.executor.prelude}\n{self.executor.query_prelude}"
        script = (
            f"me=$(id -un) spool={FOLDER}\n{self.profile}\n{preludes}\neval {shlex.quote(command)} </dev/null"
        )
        done = self.live.account.run("sh -s", stdin=script)
        stdout, stderr = map(self._anonymous, (done.stdout, done.stderr))
        return {"command": command, "status": done.returncode, "stderr": stderr, "stdout": stdout.split("\n")}

    def _anonymous(self, text):
        text = text.replace(str(self.live.dir), "/opt/cluster") if self.live.dir else text
        return text.replace(f" {socket.gethostname()}\n", " login\n")

    def by_hand(self, command, account=None):
        """What a user does beside the executor. Only its effects are in the recording."""
        if self.live:
            (self.live.sshd.account(account) if account else self.live.account).run(command, check=True)

    def admin(self, command):
        if self.live:
            self.live.admin("sh", "-c", command)

    @contextmanager
    def controller_stopped(self):
        if self.live:
            self.live.stop_controller()
        try:
            yield
        finally:
            if self.live:
                self.live.start_controller()

    async def offer(self, script="true", **fields):
        self.offers += 1
        tag = PREFIX + hashlib.sha256(f"{self.name}{self.offers}".encode()).hexdigest()[:16]
        fields.setdefault("folder", str(Path(FOLDER, self.log_dir)))
        self.last = plan(self.executor, script, tag=tag, **fields)
        log = Path(self.last.spec.log_dir, self.last.submission.log)
        if self.live and self.last.submission.log and log.parent.is_dir():
            log.touch()
            log.chmod(0o666)
        body = [line for line in script.split("\n") if not line.startswith("#")]
        lines = shlex.join([self.shebang, *self.last.submission.header, *body])
        output = await self.run(f"printf '%s\\n' {lines} | {shlex.join(self.last.submission.argv)}")
        return self.executor.submit_result(output)

    async def submit(self, script="true", **fields):
        result = await self.offer(script, **fields)
        assert isinstance(result, Accepted), result
        self.plans[result.native_id] = self.last
        return result.native_id

    def tag(self, native_id):
        return self.plans[native_id].spec.tag

    def _grouped(self, rows):
        return {native_id: [row for row in rows if row.native_id == native_id] for native_id in self.plans}

    async def rows(self):
        # An executor remembers its polls, even those that `until` leaves out of the recording. That would
        # change its commands in a replay, so each poll has a new executor.
        return await executor(self.scheduler).queue(self.run, PREFIX, list(self.plans))

    async def poll(self):
        return self._grouped(await self.rows())

    def queries(self, *native_ids):
        """What to ask accounting about these jobs, or about all."""
        return [AccountingQuery(self.tag(job), job, 0, self.log_dir) for job in native_ids or self.plans]

    async def history(self):
        return self._grouped(await self.executor.history(self.run, self.queries()))

    async def usage(self):
        return await self.executor.usage(self.run, self.queries())

    async def until(self, ask, wanted):
        """Ask until `wanted(answer)`. Only the answer that satisfies it is recorded."""
        deadline, kept = time.monotonic() + 150, len(self._steps)
        while not wanted(answer := await ask()):
            assert self.live and time.monotonic() < deadline, answer
            del self._steps[kept:], self.outputs[kept:]
            await asyncio.sleep(0.5)
        return answer

    async def seen(self, **states):
        """Wait until each job named under a state is in it, and return the last row of every job."""
        pairs = [(state, job) for state, jobs in states.items() for job in jobs]

        def all_in(state, rows):
            return rows and all(row.over if state == "over" else row.state == state for row in rows)

        rows = await self.until(self.poll, lambda rows: all(all_in(state, rows[job]) for state, job in pairs))
        return {job: found[-1] for job, found in rows.items() if found}

    async def accounted(self, *jobs):
        """Wait until accounting has the end of each job, and return those rows."""
        rows = await self.until(
            self.history,
            lambda rows: all(rows[job] and rows[job][0].tag and rows[job][0].record for job in jobs),
        )
        return {job: rows[job][0] for job in jobs}

    async def control(self, action, *targets):
        targets = [Target(target) if isinstance(target, str) else target for target in targets]
        return await self.executor.control(self.run, action, targets)

    async def update(self, native_id, **changes):
        changes, spec = msgspec.convert(changes, Changes), self.plans[native_id].spec
        await self.executor.update(self.run, native_id, spec.job, changes)
        spec.job = changes.applied(spec.job)
