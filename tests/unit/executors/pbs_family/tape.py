"""Runs an executor against a recording of a real scheduler, or against the scheduler to make one.

A replay fails if the executor sends any command but the recorded one. To record again, name a test cluster
on which every job may be deleted. It needs job history; the nodes cn01, cn02 and gpu01 (4 GPUs), with 32 CPUs
each; and beside its default queue (48 h) the queues short (30 min), closed (disabled) and route (to short,
then the default).

    RECORD_CONFIG=cluster.toml RECORD_ADMIN=PREFIX RECORD_SERVER=COMMAND pytest PATHS -k on_pbs

PREFIX runs a command as the scheduler's administrator; `COMMAND stop` and `COMMAND start` control its server.
In the committed recordings, the paths of the installation have been shortened.
"""

import asyncio
import hashlib
import json
import os
import shlex
import time
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from broker import config
from broker.executors import unreadable
from broker.executors.interface import Accepted, AccountingQuery, CommandResult, Indexes, SubmitSpec, Target
from broker.executors.pbs import Pbs
from broker.executors.torque import Torque
from broker.messages.job import Changes, Job

PREFIX = "b-test-"
SPOOL = "/tmp/hpc-broker-recording"
LOG_DIR = f"{SPOOL}/logs"
EXECUTORS = {"pbs": Pbs, "torque": Torque}


def executor(scheduler):
    return EXECUTORS[scheduler](config.Cluster(scheduler=scheduler, host="login"))


def order(executor, tag=PREFIX + "0" * 20, script="true", **fields):
    """A request, weighed against its directives."""
    job = msgspec.convert({"script": script, **fields}, Job)
    directives = executor.directives(job.script)
    return SubmitSpec(
        job=job,
        directives=directives,
        tag=tag,
        name=job.name or directives.name or "job",
        workdir="/work",
        log_dir=LOG_DIR,
        hold=directives.hold if job.hold is None else job.hold,
        array=Indexes(job.array.values(), job.array.max_running) if job.array else directives.array,
    )


def recording(scheduler, name):
    return Path(__file__).parent.parent / scheduler / "recordings" / f"{name}.json"


def by_index(rows):
    return {index: row for row in rows for index in row.indexes}


class Site:
    """An executor and the jobs submitted through it."""

    def __init__(self, scheduler, name):
        self.scheduler, self.name = scheduler, name
        self.executor = executor(scheduler)
        self.orders = {}
        self.count = 0
        self.live = None
        if path := os.environ.get("RECORD_CONFIG"):
            (self.live,) = config.load(Path(path)).clusters.values()
            assert self.live.scheduler == scheduler, "select one scheduler's tests with -k"
        self.steps = [] if self.live else json.loads(recording(scheduler, name).read_text())

    async def run(self, command):
        if self.live:
            output = await self._ssh(command)
            step = {"command": command, "status": output.status, "stderr": output.stderr}
            self.steps.append({**step, "stdout": output.stdout.split("\n")})
            return output
        step = self.steps.pop(0)
        assert command == step["command"], "the command has changed, so record again"
        return CommandResult(step["status"], "\n".join(step["stdout"]), step["stderr"])

    async def _ssh(self, command):
        at = self.live
        options = ["-Fnone", "-oBatchMode=yes", f"-oUserKnownHostsFile={at.known_hosts}", f"-i{at.key}"]
        script = f"me={at.user} spool={SPOOL}; mkdir -p {LOG_DIR}; cd\n{at.setup or ''}\n"
        script += f"{self.executor.prelude}\neval {shlex.quote(command)} </dev/null\n"
        return await _call(["ssh", *options, f"-p{at.port or 22}", f"{at.user}@{at.host}", "sh -s"], script)

    async def outside(self, variable, command):
        """Something that the executor does not do itself. Its effects are in the recording."""
        if self.live:
            output = await _call([*shlex.split(os.environ[variable]), *shlex.split(command)])
            assert output.status == 0, output.words

    async def admin(self, command):
        await self.outside("RECORD_ADMIN", command)

    @asynccontextmanager
    async def setting(self, name, value, usual):
        await self.admin(f"qmgr -c 'set server {name}={value}'")
        try:
            yield
        finally:
            await self.admin(f"qmgr -c 'set server {name}={usual}'")

    def forgetful(self):
        """The server keeps nothing of a job once it has ended."""
        if self.scheduler == "pbs":
            return self.setting("job_history_enable", "false", "true")
        return self.setting("keep_completed", "0", "600")

    async def offer(self, script="true", **fields):
        """Submit the script itself, with no wrapper, and return the receipt."""
        self.count += 1
        tag = PREFIX + hashlib.sha256(f"{self.name}{self.count}".encode()).hexdigest()[:20]
        self.last = order(self.executor, tag, script, **fields)
        argv = self.executor.submission(self.last).argv
        body = [line for line in script.split("\n") if not line.startswith("#")]
        output = await self.run(f"printf '%s\\n' '#!/bin/bash' {shlex.join(body)} | {shlex.join(argv)}")
        return self.executor.submit_result(output)

    async def submit(self, script="true", **fields):
        receipt = await self.offer(script, **fields)
        assert isinstance(receipt, Accepted), receipt
        self.orders[receipt.native_id] = self.last
        return receipt.native_id

    async def poll(self):
        """The rows of each job."""
        found = {native_id: [] for native_id in self.orders}
        with unreadable.collect() as odd:
            rows = await self.executor.queue(self.run, PREFIX, list(self.orders))
        assert not odd
        for row in rows:
            assert row.tag == self.orders[row.native_id].tag
            found[row.native_id].append(row)
        return found

    async def until(self, wanted, ask=None):
        """Poll until `wanted(answer)`. Only the poll that satisfies it is recorded."""
        deadline, kept = time.monotonic() + 100, len(self.steps)
        while not wanted(answer := await (ask or self.poll)()):
            assert self.live and time.monotonic() < deadline, answer
            del self.steps[kept:]
            await asyncio.sleep(1)
        return answer

    async def seen(self, **states):
        """Wait until each job named under a state is in it, and return one row of each job."""
        pairs = [(state, job) for state, jobs in states.items() for job in jobs]
        rows = await self.until(
            lambda rows: all(
                rows[job] and all(row.over if state == "over" else row.seen == state for row in rows[job])
                for state, job in pairs
            )
        )
        return {job: found[0] for job, found in rows.items() if found}

    async def control(self, action, *targets):
        targets = [Target(target) if isinstance(target, str) else target for target in targets]
        return await self.executor.control(self.run, action, targets)

    async def update(self, native_id, **changes):
        changes, order = msgspec.convert(changes, Changes), self.orders[native_id]
        await self.executor.update(self.run, native_id, order.job, changes)
        order.job = changes.applied(order.job)

    async def shown(self, native_id):
        """The job's attributes, as a person would look them up."""
        wide = "-w" if self.scheduler == "pbs" else "-1 -t"
        text = (await self.run(f"qstat -f {wide} {shlex.quote(native_id)} | grep -v Variable_List")).stdout
        return dict(line.strip().split(" = ", 1) for line in text.split("\n") if " = " in line)

    def sought(self, *native_ids):
        return [AccountingQuery(self.orders[native_id].tag, native_id, 0, "logs") for native_id in native_ids]

    async def empty(self):
        if self.live:
            await self._ssh(f"rm -r {LOG_DIR}")
        if self.scheduler == "pbs":
            await self.admin("sh -c 'qselect -x | xargs -r qdel -x -W force; true'")
        else:
            await self.admin("sh -c 'qselect | xargs -r qdel; sleep 3; qselect | xargs -r qdel -p; true'")


async def _call(argv, text=""):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*argv, stdin=pipe, stdout=pipe, stderr=pipe)
    stdout, stderr = await process.communicate(text.encode())
    return CommandResult(process.returncode, stdout.decode(errors="replace"), stderr.decode(errors="replace"))


@asynccontextmanager
async def played(scheduler, request):
    site = Site(scheduler, request.node.originalname.removeprefix("test_"))
    await site.empty()
    yield site
    if site.live:
        path = recording(scheduler, site.name)
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(site.steps, indent=1) + "\n")
        await site.empty()
    else:
        assert not site.steps, "part of the recording was not played"
