"""A rig whose workers reach every server through a `Wire`, and whose jobs count their own runs."""

import asyncio
import itertools
from contextlib import ExitStack
from urllib.parse import urlsplit

import asyncpg

from tests.faults.wires import Wire
from tests.support import GATE, QUICK, Rig, until
from tests.support.waiting import PATIENCE

# Lines for a shim of sbatch or qsub. The real command reads its script file, the last argument, before it
# talks to the scheduler, so a submission that lands late carries what the file held at the start.
READS_ITS_SCRIPT = """copy=$(mktemp "$HOME/submitted.XXXXXX") left=$#
for word; do
    shift
    left=$((left - 1))
    [ "$left" -gt 0 ] || { cat "$word" >"$copy"; word=$copy; }
    set -- "$@" "$word"
done"""
_logins = itertools.count()
_HOLDERS = """
SELECT leases.name, holder FROM leases JOIN workers ON workers.name = holder
WHERE expires > extract(epoch from clock_timestamp())
"""


class Bench(Rig):
    """Each of `sites` is the same login on `cluster`, by default the shared Slurm, with the `table` given.

    `wires` has "rabbitmq", "postgres" and one for each site. The database is PostgreSQL by default.
    """

    def __init__(self, servers, sites=("alpha",), *, cluster=None, table=None, workers=1, **settings):
        super().__init__(servers, {}, workers=workers, **{"database": "postgres"} | settings)
        self._sites, self._scheduler, self._table = sites, cluster, table or {}
        self._wiring = ExitStack()
        self.wires = {}

    def _settle(self):
        self._scheduler = self._scheduler or self._servers.cluster("slurm")
        self.account = self._scheduler.sshd.account(f"{self._servers.login}-f{next(_logins)}")
        table = self._scheduler.cluster_config(self.account) | QUICK | self._table
        self._clusters = dict.fromkeys(self._sites, table)
        super()._settle()
        self._wired = {"clusters": {}}
        for site in self._sites:
            self._wired["clusters"][site] = table | {"port": self._wire(site, table["port"]).port}
        for name, key in (("rabbitmq", "amqp_url"), ("postgres", "database_url")):
            if port := urlsplit(url := self.settings[key]).port:
                self._wired[key] = self._wire(name, port).through(url)
        if "database_url" in self._wired:
            self._wired["database_url"] += "?sslmode=disable"  # so that a wire can read it

    def _wire(self, name, port):
        self.wires[name] = self._wiring.enter_context(Wire(port))
        return self.wires[name]

    def spawn_worker(self, env=None, wired=True, **overrides):
        return super().spawn_worker(env, **(self._wired if wired else {}) | overrides)

    def sites_with(self, **changes):
        """The `clusters` setting for a worker whose sites differ in these keys."""
        return {site: table | changes for site, table in self._wired["clusters"].items()}

    async def _shut_down(self):
        with self._wiring:
            await super()._shut_down()

    async def job(self, gated=False, **job):
        """Submit a job that notes each run, and return its id. A gated one waits for `release`."""
        return await self.submit(script(gated), **job)

    def release(self, job_id):
        (self.account.home / f"{job_id}.go").touch()

    def runs(self, job_id):
        file = self.account.home / f"{job_id}.runs"
        return len(file.read_text().splitlines()) if file.exists() else 0

    async def ran_once(self, *job_ids, timeout=PATIENCE):
        for job_id in job_ids:
            await self.events.reaches(job_id, "completed", timeout=timeout)
            assert self.runs(job_id) == 1
            assert self.events.states(job_id).count("running") == 1

    async def health(self, expected, site=None, after=0):
        """Wait for the site's latest event to say `expected`, and return it."""

        def latest():
            events = self.events.matching(type="cluster.health", site=site or self.cluster)[after:]
            return events and events[-1]["health"] == expected and events[-1]

        return await until(latest, f"the site to be {expected}")

    async def dead_letters(self):
        queue = await self.channel.declare_queue(self.names.dead, passive=True, robust=False)
        return queue.declaration_result.message_count

    async def in_scheduler(self):
        """The login's unfinished Slurm jobs whose working directory has this rig's namespace in its path."""
        line = f"squeue --noheader --format='%i %Z' | grep -F {self.names.namespace}"
        return (await asyncio.to_thread(self.account.run, line)).stdout.splitlines()

    async def sql(self, statement):
        if not hasattr(self, "_store"):
            self._store = await asyncpg.connect(self.settings["database_url"])
            self._stack.push_async_callback(self._store.close)
        return await self._store.fetch(statement)

    async def holders(self):
        """The worker that holds each lease."""
        names = {entry["worker"]: w for w in self.workers for entry in w.entries("worker started")}
        return {lease: names[holder] for lease, holder in await self.sql(_HOLDERS) if holder in names}


def script(gated=False):
    gate = GATE.replace("-e go", '-e "$HOME/$HPC_JOB_ID.go"') if gated else ""
    return f'#!/bin/sh\necho run >>"$HOME/$HPC_JOB_ID.runs"\n{gate}'
