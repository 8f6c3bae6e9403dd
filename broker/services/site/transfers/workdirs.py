"""Removing a job's default working directory, once its outputs and logs are safe elsewhere."""

import asyncio
import posixpath
from collections import Counter
from functools import partial
from shlex import join

from broker.jobs.model import JobRecord
from broker.messages.states import State
from broker.services.site.context import Context
from broker.services.site.transfers.runner import Transfers
from broker.ssh.shell import Answer, remote_code
from broker.staging.files import Fault
from broker.staging.globs import Globs

# The largest log that moves to the spool, whose quota all jobs of the site depend on.
KEPT_LOG_BYTES = 16 * 1024**2

_WHY_NOT_SAVED = {
    "large": f"is over {KEPT_LOG_BYTES // 1024**2} MiB",
    "uncopied": "could not be copied to the spool",
}


class Workdirs:
    def __init__(self, context: Context, transfers: Transfers) -> None:
        self._context, self._transfers = context, transfers
        self._removing = asyncio.Lock()  # A removal takes a shell, and may keep it for long.

    async def remove(self, job: JobRecord, *, resumed: bool) -> str | None:
        """Returns why it was not removed. `resumed` means that another worker stored the outputs."""
        assert job.outcome and job.outputs
        if job.outputs.unmatched:
            return f"{job.outputs.unmatched[0]} matched no file"
        request = await self._transfers.request(job)
        if job.outcome.state is not State.COMPLETED and any(item.only_on_success for item in request.outputs):
            return "it may hold outputs that are stored only on success"
        if job.outcome.state is State.LOST:
            return "the job may still be using it"
        if (job.counts or {}).get(State.LOST):
            return "a lost task may still be using it"
        return await self._transfers.retry(job, partial(self._attempt, job, resumed), ())

    async def _attempt(self, job: JobRecord, resumed: bool) -> None:
        spool = self._context.spool
        assert job.paths and job.outputs
        # The store's URL may have changed since, and then these keys lead nowhere.
        for file in job.outputs.files if resumed else ():
            if not await self._transfers.store(job, file.store).find(file.key):
                raise Fault(f"{file.store}:{file.key} is no longer in the store")
        async with self._removing:
            async with spool.shells.shell():  # Opening one tells where the login's home is.
                location = spool.location(job)
            if job.paths.workdir != location.absolute(location.default_workdir):
                raise Fault("it is not the default one")
            await self._save_logs(job, job.paths.workdir)
            answer = await self._call("remove_workdir", job.paths.workdir)
        if not answer.of("removed"):
            raise Fault(answer.of("errors")[0].text.strip()[:300])

    async def _save_logs(self, job: JobRecord, workdir: str) -> None:
        """Raises a Fault unless every log is in the spool, among the stored outputs, or somewhere else."""
        globs = Globs([item.glob for item in (await self._transfers.request(job)).outputs])
        here = {one.uid for one in job.allocations if not one.left}
        attempts = [attempt for run in self._context.table.runs(job) for attempt in run.attempts]
        endings = {one.allocation: one.log_ending for one in attempts if one.logs_renamed}
        started = Counter(one.allocation for one in attempts if one.start and one.allocation in here)
        for uid in started or [job.uid]:
            answer = await self._call("save_logs", uid, workdir, str(KEPT_LOG_BYTES), endings.get(uid, ""))
            for frame in answer.of("unsaved"):
                path, why = posixpath.normpath(frame.text), _WHY_NOT_SAVED[frame.fields[0]]
                if path.startswith("../") or not globs.takes(path):
                    raise Fault(f"the log {path} {why}, and is not among the outputs")
            if int(answer.of("runs")[0].fields[0]) < started[uid]:
                raise Fault("the spool no longer says where the job's logs are")

    async def _call(self, *words: str) -> Answer:
        return await self._context.spool.call([remote_code("spool/scripts/workdir.sh"), "fence", join(words)])
