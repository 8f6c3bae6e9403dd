"""A pool's runner and its spool on this machine, with real shells but no scheduler and no sshd."""

import asyncio
import os
import secrets
import subprocess
from contextlib import asynccontextmanager, suppress
from signal import SIGKILL
from types import SimpleNamespace

from broker.config import Cluster
from broker.executors import launch_plan
from broker.executors.registry import executor_for
from broker.jobs.runner_records import Exited, Key
from broker.messages.job import Job
from broker.spool import pools
from broker.spool.directory import Spool
from broker.ssh.environment import LoginInfo
from broker.ssh.shell import Shell, start_command
from tests.support.waiting import until

SHELLS = {"dash": ["dash"], "bash": ["bash", "-p"]}


class LocalShell(Shell):
    async def converse(self, text, end, time_limit):
        command = ["sh", "-c", start_command()]
        done = await asyncio.to_thread(subprocess.run, command, input=text.encode(), capture_output=True)
        return done.stdout


class LocalShells:
    def __init__(self, home, sh_is_bash=True):
        self._sh_is_bash = sh_is_bash
        self.login_info = LoginInfo("me", str(home), 0, has_bash=True)

    @asynccontextmanager
    async def shell(self):
        shell = LocalShell()
        shell.sh_is_bash = self._sh_is_bash
        yield shell


class LocalPool:
    def __init__(self, home, shell):
        cluster = Cluster(scheduler="slurm", host="unused", spool="spool", workdir_root="work")
        site = SimpleNamespace(name="site", settings=cluster)
        self.spool = Spool(site, LocalShells(home, shell == "bash"), executor_for(cluster), "db", "hpc", 1)
        # A runner kills the stray processes that bear its name, so no other on this machine may have it.
        self.home, self.shell, self.name = home, shell, secrets.token_hex(8)
        self.records, self.offset, self.process = [], 0, None

    def start(self, env=None, **settings):
        usual = {"cpus": 8, "memory": None, "gpus": 0, "walltime": 3600, "idle_timeout": 200}
        script = self.home / f"runner-{self.name}"
        script.write_text(pools.runner_script(self.spool, self.name, **usual | settings))
        env = {"PATH": "/usr/bin:/bin", "HOME": str(self.home), "SLURM_JOB_ID": "7", **(env or {})}
        # As a scheduler starts it: a shell cannot trap a signal that it was started ignoring.
        argv = ["env", "--default-signal", *SHELLS[self.shell], script]
        self.process = subprocess.Popen(argv, env=env, start_new_session=True, cwd=self.home)

    def kill(self):
        if self.process and self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, SIGKILL)
            self.process.wait()

    def job(self, script, name=None, *, cpus=1, memory=0, gpus=0, walltime=200, **fields):
        """Returns the files and the entries of a job that works in the home, unless it says otherwise."""
        uid = secrets.token_hex(8)
        record = SimpleNamespace(uid=uid, job_id=name or f"j{uid}", tenant="t", workdir_root=None)
        job = Job(script=script, **{"workdir": "~"} | fields)
        plan = launch_plan.plan(self.spool.executor, job, self.spool.location(record))
        tasks = plan.spec.array.values if plan.spec.array else [None]
        entries = [pools.Entry(Key(uid, task, 1), 1, cpus, memory, gpus, walltime) for task in tasks]
        return pools.Files(uid, 1, plan), entries

    async def order(self, **fields):
        order = pools.Order(allocation=self.name, offset=self.offset, **fields)
        reply = (await pools.exchange(self.spool, [order]))[self.name]
        self.records += reply.records
        self.offset = reply.offset
        return reply

    async def feed(self, *jobs):
        entries = [entry for _, some in jobs for entry in some]
        assert (await self.order(files=[files for files, _ in jobs], entries=entries)).fed
        return [entry.key for entry in entries]

    def seen(self, kind, key=None):
        return [one for one in self.records if isinstance(one, kind) and (key is None or one.key == key)]

    async def wait(self, kind, key=None):
        async def found():
            return self.seen(kind, key) or ((await self.order()) and self.seen(kind, key))

        return (await until(found, f"{kind.__name__} of {key}", interval=0.1))[0]

    async def run(self, *jobs):
        return [await self.wait(Exited, key) for key in await self.feed(*jobs)]

    async def exit_status(self):
        await until(lambda: self.process.poll() is not None, "the runner's end")
        await self.order()
        return self.process.returncode
