"""Controls reach only our own jobs, and a job takes nothing from another that has been given its id."""

import asyncio
import shutil
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager

import pytest

from sandbox import Sandbox, slurm_releases
from tests.faults.bench import Bench
from tests.support import until

pytestmark = pytest.mark.side_by_side("servers")

REQUESTS = ("cancel", "release", "hold", "update", "signal")
# These shims remove the tag from every option that carries it, as a site's wrapper or filter may.
REWRITES = {
    "slurm": (
        "sbatch",
        """for word; do
            shift
            case $word in
            --comment=* | --output=* | --error=* | --input=*) ;;
            /*.sh)
                copy=$(mktemp ~/copy.XXXXXX)
                grep -Ev '^#SBATCH .*--(comment|output|error|input)' "$word" >"$copy"
                set -- "$@" "$copy" ;;
            *) set -- "$@" "$word" ;;
            esac
        done
        exec "$REAL" --output=/dev/null "$@\"""",
    ),
    "sge": (
        "qsub",
        """for word; do
            shift
            [ "$last" = -N ] && set -- "$@" renamed || set -- "$@" "$word"
            last=$word
        done
        exec "$REAL" "$@\"""",
    ),
}
HELD_BY_HAND = {
    "slurm": "sbatch --parsable --hold --time=20 --output=/dev/null --wrap true",
    "sge": "qsub -terse -h -l h_rt=1200 -j y -o /dev/null -b y true",
}
RUNNING_BY_HAND = {
    "slurm": "sbatch --parsable --output=/dev/null --wrap 'exec sleep 600'",
    "sge": "qsub -terse -j y -o /dev/null -b y sleep 600",
}
CONTROLS = {"slurm": ("scancel", "scontrol"), "sge": ("qdel", "qhold", "qrls", "qalter")}
QUERIES = {"slurm": ("squeue", "sacct"), "sge": ("qstat", "qacct")}


@asynccontextmanager
async def private(scheduler):
    with Sandbox.temporary({"slurm": {"nodes": 1}}) as box:
        yield await asyncio.to_thread(getattr, box, {"slurm": "slurm", "sge": "gridengine"}[scheduler])
        await asyncio.to_thread(box.stop)


def lose_state(cluster):
    """Leave the scheduler with no jobs, and counting its ids from the start. Accounting stays."""
    if cluster.scheduler == "sge":
        cluster.admin("qdel", "-f", "-u", "*", check=False)
    cluster.stop_controller()
    if cluster.scheduler == "slurm":
        shutil.rmtree(cluster.dir / "state")
        (cluster.dir / "state").mkdir()
    else:
        (cluster.dir / "qmaster/jobseqnum").write_text("0\n")
    cluster.start_controller()


@contextmanager
def logged(account, commands):
    """Yields a function that lists the calls of these commands so far."""
    log = account.home / f"{commands[0]}.log"
    log.touch(0o666)
    log.chmod(0o666)
    with ExitStack() as shims:
        for name in commands:
            shims.enter_context(
                account.shim(name, f'echo "{name} $*" | head -n 1 >>{log}; exec "$REAL" "$@"')
            )
        yield lambda: log.read_text().splitlines()


async def by_hand(bench, line):
    return (await asyncio.to_thread(bench.account.run, line, check=True)).stdout.strip()


async def ask(bench, kind, job_id):
    words = {"signal": {"signal": "KILL"}, "update": {"changes": {"resources": {"walltime": "5m"}}}}
    await bench.publish(f"default.{kind}", {"type": kind, "job_id": job_id, **words.get(kind, {})})


@pytest.mark.parametrize("scheduler", REWRITES)
async def test_reused_ids_are_left_alone(servers, scheduler):
    """Each kind of request meets a job that had its tag, and one whose tag the site took away."""
    kinds = {f"{form}-{kind}": kind for form in ("tagged", "bare") for kind in REQUESTS}
    async with (
        private(scheduler) as cluster,
        Bench(servers, cluster=cluster, database="sqlite", workers=0) as bench,
    ):
        command, rewrite = REWRITES[scheduler]
        ids = {}
        with bench.account.shim(
            command, f'case $PWD in */bare-*) ;; *) exec "$REAL" "$@" ;; esac\n{rewrite}'
        ):
            await bench.start_worker()
            for job_id, kind in (kinds | {"last": None}).items():
                await bench.job(job_id=job_id, gated=True, hold=kind != "signal")
                ids[job_id] = (await bench.events.reaches(job_id, "held", "running"))["native_id"]
            if scheduler == "slurm":
                # Until a poll has shown this job's submit time, the broker could mistake for it another job
                # that takes its id and starts soon after.
                await bench.status_when("bare-signal", lambda job: job.record and job.record.submitted_at)
        await bench.worker.stop()
        last = time.time()
        await asyncio.to_thread(lose_state, cluster)
        if scheduler == "slurm":
            # The node kills the old jobs by their ids, and for a second refuses new ones with those ids.
            await until(lambda: not list(cluster.dir.glob("spool/*/job[0-9]*")), "the node to be empty")
            last = max(last, time.time() - 2)
        await until(lambda: time.time() > last + 4)  # submit times are in whole seconds
        for job_id, kind in kinds.items():
            line = RUNNING_BY_HAND if kind == "signal" else HELD_BY_HAND
            assert await by_hand(bench, line[scheduler]) == ids[job_id]
        with logged(bench.account, CONTROLS[scheduler]) as calls:
            # No poll may give a job up before its request is recorded. Requests are recorded in order, so
            # the answer to the last one shows that all of them are.
            bench.wires["alpha"].freeze()
            for job_id, kind in kinds.items():
                if job_id != "bare-cancel":
                    await ask(bench, kind, job_id)
            await bench.start_worker()
            await bench.client.cancel("bare-cancel")
            bench.wires["alpha"].thaw()
            # The last id goes to another job of the broker's own.
            newer = await bench.submit("exit 7")
            assert (await bench.events.reaches(newer, "queued"))["native_id"] == ids["last"]
            ends = {job_id: await bench.end(job_id, 120) for job_id in (*ids, newer)}
            await bench.events.first(type="job.usage", job_id=newer)
            in_vain = {job_id for job_id, kind in kinds.items() if kind != "cancel"}
            for job_id in in_vain:
                await bench.events.first(type="refused", job_id=job_id)

        assert [call for call in calls() if " show " not in call] == []
        assert {event["job_id"] for event in bench.events.matching(type="refused")} == in_vain
        assert (ends[newer].state, ends[newer].exit_code) == ("failed", 7)
        for job_id in ids:
            end, kind = await bench.client.get(job_id), kinds.get(job_id)
            if kind == "signal":
                assert end.state in ("failed", "lost")
            else:
                # Accounting shows that such a job never started. Slurm's may close its row only later.
                assert end.state == "cancelled" or (end.state, scheduler) == ("lost", "slurm"), job_id
                assert end.state == "cancelled" or kind != "cancel", job_id
                assert (end.exit_code, end.usage) == (None, None), job_id
        listing = await by_hand(bench, "squeue -h" if scheduler == "slurm" else "qstat | tail -n +3")
        assert len(listing.splitlines()) == len(kinds)


async def test_a_job_that_ends_before_slurm_loses_its_state_keeps_its_result(servers):
    """Accounting then calls it cancelled, or in Slurm 26.05 goes on calling it running."""
    async with private("slurm") as cluster, Bench(servers, cluster=cluster, database="sqlite") as bench:
        job_id = await bench.job(gated=True)
        native_id = (await bench.events.reaches(job_id, "running"))["native_id"]

        async def accounted(state):
            return await by_hand(bench, f"sacct -nXP -o State -j {native_id}") == state

        await until(lambda: accounted("RUNNING"), "accounting to hear of the start", 60, 0.5)
        await bench.worker.stop()
        await asyncio.to_thread(cluster.stop_controller)
        bench.release(job_id)
        await until(lambda: list(bench.account.home.glob(".hpc-broker/*/inbox/*,exited,*")), "its end")
        await asyncio.to_thread(lose_state, cluster)
        wrong = "CANCELLED" if slurm_releases.version(cluster.release) < "26.05" else "RUNNING"
        await until(lambda: accounted(wrong), f"accounting to say {wrong}", 60, 0.5)
        await bench.start_worker()
        await bench.ran_once(job_id)


@pytest.mark.parametrize("scheduler", REWRITES)
async def test_jobs_without_their_tag_are_followed(servers, scheduler):
    cluster = await asyncio.to_thread(servers.cluster, scheduler)
    table = {"poll_interval": 0.5, "grace_period": 3}
    async with Bench(servers, cluster=cluster, database="sqlite", table=table, workers=0) as bench:
        with bench.account.shim(*REWRITES[scheduler]), logged(bench.account, QUERIES[scheduler][:1]) as polls:
            await bench.start_worker()
            long, doomed, held = [await bench.job(gated=True, hold=hold) for hold in (False, False, True)]
            array = await bench.job(gated=True, array={"end": 1})
            for job_id in (long, doomed, array):
                await bench.events.reaches(job_id, "running")
            shown = await by_hand(
                bench,
                "squeue --me -O Comment:99,STDOUT:299,Command:299" if scheduler == "slurm" else "qstat -r",
            )
            assert "h-" not in shown.replace(str(bench.account.home), "")
            # Long enough for a job that polls do not show to be given up.
            enough, later = len(polls()) + 4, time.monotonic() + 4
            await until(lambda: len(polls()) >= enough and time.monotonic() > later)
            await until(lambda: bench.runs(doomed), "the script to begin")
            await bench.client.cancel(doomed)
            await bench.client.release(held)
            assert (await bench.end(doomed)).state == "cancelled"
            assert bench.runs(doomed) == 1
            for job_id in (long, held, array):
                bench.release(job_id)
            await bench.ran_once(long, held)
            assert (await bench.end(array)).state == "completed"
            await bench.events.first(type="job.usage", job_id=long)
        assert not await by_hand(bench, "squeue --me -h" if scheduler == "slurm" else "qstat")


async def test_jobs_that_the_cells_filter_hides_from_qstat_are_not_taken_for_gone(servers):
    table = {"poll_interval": 0.5, "grace_period": 1}
    async with (
        private("sge") as cluster,
        Bench(servers, cluster=cluster, database="sqlite", table=table, workers=0) as bench,
    ):
        with logged(bench.account, ["qstat"]) as polls:
            await bench.start_worker()
            tagged = await bench.job(gated=True)
            await bench.events.reaches(tagged, "running")
            with bench.account.shim(*REWRITES["sge"]):
                short, long, held = [await bench.job(gated=True, hold=hold) for hold in (False, False, True)]
                for job_id, state in ((short, "running"), (long, "running"), (held, "held")):
                    await bench.events.reaches(job_id, state)
            (filters := next(cluster.dir.rglob("common")) / "sge_qstat").write_text("-l lic=99\n")
            assert not await by_hand(bench, "qstat -q '*'")
            # Polls then ask for numbers that Grid Engine knows, and for one that has gone.
            bench.release(short)
            await bench.ran_once(short)
            enough, later = len(polls()) + 12, time.monotonic() + 4
            await until(lambda: len(polls()) >= enough and time.monotonic() > later)
            assert [bench.events.states(one)[-1] for one in (tagged, long, held)] == ["running"] * 2 + [
                "held"
            ]
            filters.unlink()
            await bench.client.release(held)
            for job_id in (tagged, long, held):
                bench.release(job_id)
            await bench.ran_once(tagged, long, held)


@pytest.mark.parametrize("scheduler", REWRITES)
async def test_many_requests_share_the_default_budget(servers, scheduler):
    cluster = await asyncio.to_thread(servers.cluster, scheduler)
    table = {"poll_interval": 30, "queries_per_minute": 12}
    async with Bench(servers, cluster=cluster, database="sqlite", table=table, workers=0) as bench:
        with logged(bench.account, QUERIES[scheduler]) as queries:
            began = time.monotonic()
            await bench.start_worker()
            jobs = await asyncio.gather(*(bench.job(hold=True) for _ in range(40)))
            for job_id in jobs:
                await bench.events.reaches(job_id, "held")
            await asyncio.gather(*(ask(bench, "update", job_id) for job_id in jobs))
            # With a query for each, they would take 200 s.
            await until(
                lambda: len(bench.events.matching(type="job.updated")) == len(jobs), "the updates", 120
            )
            await asyncio.gather(*(ask(bench, "cancel", job_id) for job_id in jobs))
            for job_id in jobs:
                await bench.events.reaches(job_id, "cancelled")
            assert not await by_hand(bench, "squeue --me -h" if scheduler == "slurm" else "qstat")
            assert len(queries()) <= 8 + 12 * (time.monotonic() - began) / 60 + 1


async def test_a_signal_is_sent_once_or_called_uncertain(servers):
    """The shims kill their process group, as `timeout` does when a command has hung for too long."""
    async with Bench(servers, database="sqlite", workers=0) as bench:
        home = bench.account.home
        hang = 'hang() { [ ! -e ~/"$1" ] || { rm ~/"$1"; kill -s KILL 0; }; }; '
        with (
            bench.account.shim(
                "squeue", '[ ! -e ~/stuck ] || { echo >>~/hung; kill -s KILL 0; }; exec "$REAL" "$@"'
            ),
            bench.account.shim(
                "scancel", f'{hang}hang before; "$REAL" "$@" || exit; echo >>~/sent; hang after'
            ),
        ):
            await bench.start_worker()
            job_id = await bench.submit(
                "trap 'echo >>~/got' USR1; touch ~/got\nuntil [ -e ~/go ]; do sleep 0.2; done"
            )
            await until((home / "got").exists)
            await bench.events.reaches(job_id, "running")

            def count(name):
                return len((home / name).read_text()) if (home / name).exists() else 0

            (home / "stuck").touch()
            await bench.client.signal(job_id, "USR1", request_id="listing")
            await bench.health("down")
            enough = count("hung") + 2
            await until(lambda: count("hung") >= enough, "listings to fail while the request waits")
            (home / "stuck").unlink()
            await until(lambda: count("got") == 1, "the signal that waited for a listing")
            for moment, sent in (("before", 1), ("after", 2)):
                (home / moment).touch()
                await bench.client.signal(job_id, "USR1", request_id=moment)
                assert (await bench.events.first(type="refused", request_id=moment))["code"] == "uncertain"
                assert count("sent") == sent
            await until(lambda: count("got") >= 2, "the signal whose answer was lost")
            (home / "go").touch()
            await bench.end(job_id)
        assert count("got") == 2
        assert not bench.events.matching(type="refused", request_id="listing")
