import itertools
from contextlib import ExitStack

import pytest

from sandbox.relay import Relay
from tests.support import GATE, Rig

# Each login is a Unix user that stays on the machine, so the next run takes the same names again.
_logins = itertools.count()


class TwoSites(Rig):
    """`alpha` is Slurm and `beta` Grid Engine, each behind a relay. Jobs note their runs in one directory."""

    def __init__(self, servers, slurm="slurm", **settings):
        super().__init__(servers, {}, **settings)
        self._slurm = slurm
        self.relays, self.accounts, self._relaying = {}, {}, ExitStack()

    def _settle(self):
        self._clusters = {}
        for name, scheduler in (("alpha", self._slurm), ("beta", "sge")):
            self.accounts[name] = account = self._servers.account(scheduler, f"-r{next(_logins)}")
            table = self._servers.table(scheduler, account, labels={"name": name})
            self.relays[name] = self._relaying.enter_context(Relay(table["port"]))
            self._clusters[name] = table | {"port": self.relays[name].port}
        self.dir.chmod(0o777)
        super()._settle()

    async def _shut_down(self):
        with self._relaying:
            await super()._shut_down()

    def script(self, gated=False, code=0):
        gate = GATE.replace("-e go", f'-e "{self.dir}/$HPC_JOB_ID.go"') if gated else ""
        # A retry on the other cluster adds to the same file as another user.
        return f'#!/bin/sh\n(umask 0; echo run >>"{self.dir}/$HPC_JOB_ID.runs")\n{gate}exit {code}\n'

    async def job(self, job_id, gated=False, code=0, **job):
        return await self.submit(self.script(gated, code), job_id, **job)

    def release(self, *job_ids):
        for job_id in job_ids:
            (self.dir / f"{job_id}.go").touch()

    def runs(self, job_id):
        file = self.dir / f"{job_id}.runs"
        return len(file.read_text().splitlines()) if file.exists() else 0

    def cut_off(self, name):
        self.relays[name].refuse()
        self.relays[name].cut()

    def spool_files(self, name, pattern):
        return list(self.accounts[name].home.glob(f".hpc-broker/*/{pattern}"))

    def logged(self, words):
        return [entry for worker in self.workers for entry in worker.entries() if words in entry["event"]]


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.extended)])
def database(request):
    return request.param


@pytest.fixture
def sites(servers):
    return lambda **settings: TwoSites(servers, **settings)
