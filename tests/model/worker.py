"""A worker process made of the real services. Each of its calls can be delayed, cut, or its last."""

import asyncio
import contextvars
import time
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

from broker.database import leases, restores
from broker.database.engine import DatabaseUnavailable
from broker.database.leases import LeaseLost
from broker.jobs.model import PLANNER
from broker.services.planner import service as planner
from broker.services.site import service
from broker.services.site.context import Access
from broker.ssh.environment import LoginInfo
from broker.ssh.login import SshError
from tests.model.database import Connection
from tests.model.login_node import Script

_WORKER = contextvars.ContextVar("worker")
_NO_QUERIES = SimpleNamespace(serving=lambda *_: nullcontext())
# A command is on its way for far less time than a listing of the queue stays fresh.
_LONGEST_TRANSIT = 2


class Worker:
    """It takes every lease. A worker that has been replaced is not told, and goes on until it is fenced."""

    def __init__(self, scenario):
        self.scenario, self.awake, self.dead = scenario, asyncio.Event(), False
        self.awake.set()
        self._database = Connection(scenario.database, partial(self.travel, DatabaseUnavailable))
        context = contextvars.copy_context()
        context.run(_WORKER.set, self)
        self._task = context.run(scenario.spawn, self._run())

    def kill(self):
        self.dead = True
        self._task.cancel()

    async def travel(self, error):
        """A call or its answer is on its way, and anything may happen meanwhile."""
        self.scenario.meanwhile()
        await asyncio.sleep(self.scenario.latency())
        await self.check_awake()
        if self.scenario.happens("an SSH call is cut" if error is SshError else "a database call is cut"):
            raise error("the connection was lost")

    async def check_awake(self):
        if not self.dead:
            await self.awake.wait()
        if self.dead:
            raise asyncio.CancelledError

    async def _run(self):
        config, database, written = self.scenario.config, self._database, {}
        services = {PLANNER: partial(planner.serve, config, database, written)}
        for site in config.sites():
            arguments = config, {}, _NO_QUERIES, Access(site), database, written, self.scenario.database.id
            services[site.name] = partial(service.serve, *arguments)
        self._catch_up()
        async with asyncio.TaskGroup() as group:
            for name, serve in services.items():
                group.create_task(self._hold(name, serve))

    async def _hold(self, name, serve):
        """As in a real worker, a service that has failed starts again with a new epoch."""
        while self.scenario.worker is self:
            try:
                lease = self.scenario.database.transaction(partial(leases.interrupt, name=name))
                await serve(lease, asyncio.Event())
            except* (DatabaseUnavailable, LeaseLost):
                if self._catch_up():
                    asyncio.get_running_loop().call_later(2, self._restart, self.scenario.worker)
            await asyncio.sleep(1)

    def _catch_up(self):
        """Replay the journal if a restore has been noticed, and return whether one has."""
        if replaying := self.scenario.database.transaction(restores.state).replaying:
            self.scenario.database.catch_up()
        return replaying

    def _restart(self, worker):
        """A restore that is noticed ends every lease. An idle service learns that at its next renewal."""
        if self.scenario.worker is worker and not worker.dead:
            worker.kill()
            self.scenario.worker = Worker(self.scenario)


class ShellPool:
    """Stands in for the SSH connection to a site, and for each of its shells."""

    login_info = LoginInfo("me", "/home/me", 0)
    login = profile_problem = None
    needs_login = needs_bash = False

    def __init__(self, settings, prelude):
        self.worker = _WORKER.get()
        self._scenario = self.worker.scenario
        self.site = self._scenario.sites[settings.host]

    @asynccontextmanager
    async def shell(self):
        yield self

    async def run(self, text, time_limit, **_):
        script = Script(self._scenario, self.site, text)
        # Most calls only find the inbox empty. Faults are saved for the calls that matter.
        if text.endswith("\ninbox") and not self.site.spool.inbox and not self._scenario.happens("any call"):
            await self.worker.check_awake()
            return await script.execute()
        sent = time.monotonic()
        await self.worker.travel(SshError)
        if '["control"' in text and time.monotonic() > sent + _LONGEST_TRANSIT:
            raise SshError("the connection was lost")
        # The login node finishes a script even if the worker dies.
        answer = await asyncio.shield(self._scenario.spawn(script.execute()))
        await self.worker.travel(SshError)
        return answer

    async def lost(self):
        await asyncio.Future()

    def close(self):
        pass
