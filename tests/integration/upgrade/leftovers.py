"""Runs the released broker until it has jobs in every phase, and checks in its database that it has."""

import asyncio
import time
from collections import Counter

import msgspec

from tests.support import until

CLUSTERS = ("first", "second")
PHASES = {"new", "planning", "ready", "staging", "sending", "doubt", "live", "collecting", "closing"}
PHASES |= {"done", "swept"}
LATER = "#SBATCH --begin=now+1day\n#$ -a 206801010000\n"
# The release gives sbatch or qsub the script on standard input.
_SUBMIT = """
script=$(cat)
go_on() { waited=0; until [ -e "$HOME/old-gone" ] || [ $((waited += 1)) -gt 900 ]; do sleep 0.2; done; }
case $(cat "$HOME/next-submit") in
hangs) touch "$HOME/hanging"; go_on; printf '%s\\n' "$script" | "$REAL" "$@"; touch "$HOME/hung"; exit ;;
lands) (go_on; printf '%s\\n' "$script" | "$REAL" "$@" >"$HOME/landed") </dev/null >/dev/null 2>&1 & ;;
fails) ;;
*) printf '%s\\n' "$script" | "$REAL" "$@"; exit ;;
esac
echo 'error: timed out waiting for an answer' >&2
exit 1
"""
_WAITS = 'waited=0; until [ -e "$HOME/{}.go" ] || [ $((waited += 1)) -gt 400 ]; do sleep 0.5; done\n'
_COMMANDS = {"slurm": ("sbatch", "scancel", "sacct"), "sge": ("qsub", "qdel", "qacct")}


def script(gate=None, code=0, top=""):
    """It notes each run in the home folder, and leaves a line in each stream and an output file."""
    return (
        f"#!/bin/sh\n{top}"
        "trap 'echo signalled' USR1\n"
        'echo "$HPC_JOB_ID${HPC_ARRAY_INDEX:+.$HPC_ARRAY_INDEX}" >>"$HOME/runs"\n'
        'echo "out $HPC_JOB_ID $WORD"; echo "err $HPC_JOB_ID" >&2; [ ! -e input ] || cat input\n'
        f'echo "$HPC_JOB_ID" >result\n{_WAITS.format(gate) if gate else ""}exit {code}\n'
    )


class Leftovers:
    """`store` is the relay in front of the file store. The cluster "away" cannot be reached."""

    def __init__(self, deployment, accounts, store):
        self.deployment, self.accounts, self._store = deployment, accounts, store
        self.jobs = {}  # each request, by job id
        self._wanted = {}  # the phase and the state in which each is to be left

    def open_gate(self, gate):
        for account in self.accounts.values():
            (account.home / f"{gate}.go").touch()

    def scheduler(self, cluster):
        return self.deployment.settings["clusters"][cluster]["scheduler"]

    def runs(self):
        files = [account.home / "runs" for account in self.accounts.values()]
        return Counter(line for file in files if file.exists() for line in file.read_text().split())

    async def _submit(self, job_id, phase, state, **job):
        self.jobs[job_id] = {"script": script(), "env": {"WORD": "kept"}} | job
        if phase:
            self._wanted[job_id] = (phase, state)
        await self.deployment.request("submit", job_id, job=self.jobs[job_id])

    async def _on_each(self, name, phase, state, **job):
        for cluster in CLUSTERS:
            await self._submit(f"{name}-{cluster}", phase, state, cluster=cluster, **job)

    async def _ask_each(self, kind, name, **fields):
        for cluster in CLUSTERS:
            await self.deployment.request(kind, f"{name}-{cluster}", **fields)

    async def _astray(self):
        rows = await self.deployment.sql("SELECT job_id, phase, state FROM jobs")
        found = {job_id: (phase, state) for job_id, phase, state in rows}
        return {id: found.get(id) for id, wanted in self._wanted.items() if found.get(id) != wanted}

    async def _settle(self):
        deadline = time.monotonic() + 60
        while astray := await self._astray():
            assert time.monotonic() < deadline, f"the release left these elsewhere: {astray}"
            await asyncio.sleep(0.1)

    async def _rows(self, query, count):
        async def counted():
            return len(await self.deployment.sql(query)) == count

        await until(counted, f"{count} rows of {query}", interval=0.1)

    async def make(self, release, shims):
        """`shims` is an ExitStack, which the caller closes before today's code starts."""
        await self._sweep_one(release)
        worker = await self.deployment.start(release)
        await self._leave_the_settled(shims)
        await self._leave_unclear_submissions(shims)
        await self._leave_what_no_site_has_seen()
        await worker.kill()
        await self._prove()
        await self._go_on_without_a_worker()

    async def _sweep_one(self, release):
        worker = await self.deployment.start(release, retention_days=1 / 86400)
        await self._submit("swept", "done", "completed", cluster="first")
        await self._settle()
        # The release keeps a folder for ten minutes, whatever its settings say.
        await self.deployment.sql("UPDATE jobs SET ended = ended - 3600")
        self._wanted["swept"] = ("swept", "completed")
        await self._settle()
        assert await worker.stop() == 0

    async def _leave_the_settled(self, shims):
        outputs = [{"glob": "result", "store": "results"}]
        await self._on_each("finished", "done", "completed", outputs=outputs)
        await self._on_each("failed", "done", "failed", script=script(code=3))
        for name in ("running", "signalled", "cancelled", "cancelling", "cancel-stored", "cancel-unread"):
            gate = "end" if name in ("running", "signalled") else "never"
            await self._on_each(name, "live", "running", script=script(gate), outputs=outputs)
        await self._on_each("ended", "live", "running", script=script("unwatched"), outputs=outputs)
        await self._on_each("ended-badly", "live", "running", script=script("unwatched", 3))
        await self._on_each("collecting", "live", "running", script=script("collect"), outputs=outputs)
        await self._on_each("closing", "live", "running", script=script("collect"))
        await self._on_each("queued", "live", "queued", script=script(top=LATER))
        for name in ("held", "release-stored"):
            await self._on_each(name, "live", "held", hold=True)
        tasks = script("$HPC_JOB_ID.$HPC_ARRAY_INDEX")
        for cluster in CLUSTERS:
            self.open_gate(f"array-{cluster}.0")
        await self._on_each("array", "live", "running", script=tasks, array={"end": 2, "max_running": 1})
        for cluster, other in zip(CLUSTERS, reversed(CLUSTERS), strict=True):
            after = [{"job_id": f"running-{other}"}]
            await self._submit(f"child-{cluster}", "planning", "waiting", cluster=cluster, after=after)
        await self._submit("unplaced", "planning", "waiting", selector={"place": "away"})
        await self._submit("ready", "ready", "accepted", cluster="away")
        await self.deployment.publish("submit", b"not JSON")
        await self._settle()
        for cluster in CLUSTERS:
            await self.deployment.events.reaches(f"array-{cluster}", "completed", index=0)
            await self.deployment.events.reaches(f"array-{cluster}", "running", index=1)

        self._store.freeze()
        for cluster, account in self.accounts.items():
            _, cancel, accounting = _COMMANDS[self.scheduler(cluster)]
            shims.enter_context(account.shim(cancel, "echo 'error: no answer' >&2; exit 1"))
            shims.enter_context(account.shim(accounting, "exit 0"))
            self._wanted[f"collecting-{cluster}"] = ("collecting", "collecting")
            self._wanted[f"closing-{cluster}"] = ("closing", "completed")
        self.open_gate("collect")
        inputs = [{"path": "input", "store": "results", "key": "input"}]
        await self._on_each("staging", "staging", "staging", inputs=inputs)
        await self._settle()

    async def _leave_unclear_submissions(self, shims):
        for cluster, account in self.accounts.items():
            shims.enter_context(account.shim(_COMMANDS[self.scheduler(cluster)][0], _SUBMIT))
        for way, phase in (("hangs", "sending"), ("lands", "doubt"), ("fails", "doubt")):
            for account in self.accounts.values():
                (account.home / "next-submit").write_text(way)
            await self._on_each(f"submit-{way}", phase, "accepted", hold=way == "hangs")
            await self._settle()
            for account in self.accounts.values():
                await until((account.home / "hanging").exists, "the submit command to hang")
        await self._ask_each("cancel", "cancelling")
        await until(self._cancels_are_stored, "the cancels to be stored")

    async def _cancels_are_stored(self):
        rows = await self.deployment.sql("SELECT data FROM jobs WHERE job_id LIKE 'cancelling-%'")
        return all(msgspec.msgpack.decode(data).get("cancelling") for (data,) in rows)

    async def _leave_what_no_site_has_seen(self):
        """As when the worker that holds every lease has died, and another still takes requests."""
        sql = self.deployment.sql
        await sql(f"INSERT INTO workers VALUES ('dead', {time.time() + 3600}, '')")
        await sql("UPDATE leases SET holder = 'dead', epoch = epoch + 1")
        worker = self.deployment.workers[-1]
        await until(
            lambda: (
                {*CLUSTERS, "_relay"}
                <= {e.get("site") for e in worker.entries() if e["event"] == "lease given up"}
            ),
            "the worker to let go",
        )
        await self._on_each("new", "new", "accepted")
        await self._ask_each("cancel", "cancel-stored")
        await self._ask_each("release", "release-stored")
        await self._settle()
        await self._rows("SELECT 1 FROM controls WHERE job_id LIKE '%-stored-%'", 2 * len(CLUSTERS))

    async def _prove(self):
        sql = self.deployment.sql
        assert await sql("SELECT version_num FROM alembic_version") == [("0001",)]
        assert not await self._astray()
        assert {phase for (phase,) in await sql("SELECT phase FROM jobs")} == PHASES
        assert await self._cancels_are_stored()
        await self._rows("SELECT 1 FROM controls WHERE job_id LIKE '%-stored-%'", 2 * len(CLUSTERS))
        await self._rows("SELECT 1 FROM events WHERE sent IS NULL AND subject LIKE 'new-%'", len(CLUSTERS))
        assert not self.deployment.events.states("new-first")
        await sql("DELETE FROM workers")  # This spares the test the wait for the leases to run out.

    async def _go_on_without_a_worker(self):
        deployment = self.deployment
        await self._on_each("unread", None, None)
        await self._ask_each("cancel", "cancel-unread")
        await deployment.wait_for_messages("submit", len(CLUSTERS))
        await deployment.wait_for_messages("control", len(CLUSTERS))
        await deployment.wait_for_messages("dead", 1)
        self.open_gate("unwatched")
        for account in self.accounts.values():
            (account.home / "old-gone").touch()
        for account in self.accounts.values():
            await until((account.home / "hung").exists, "the submit command to go on")
            landed = account.home / "landed"
            await until(lambda file=landed: file.exists() and file.read_text(), "the late job to land")
            # Two jobs end now, besides the late one.
            await until(
                lambda home=account.home: len(list(home.glob(".hpc-broker/*/inbox/*,exited,*"))) >= 3,
                "jobs to end with no worker up",
            )
