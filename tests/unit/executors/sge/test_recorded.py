"""The executor's own exchanges with Son of Grid Engine 8.1.9."""

from datetime import UTC, datetime

import pytest

from broker.executors.interface import AccountingQuery, Deferred, SchedulerError, Target
from broker.messages.states import Refusal
from tests.unit.executors.live import sandbox_cluster
from tests.unit.executors.recorder import FOLDER, TAG, Recorder, by_index

MIB = 1024**2
SLEEP = "sleep 600"


@pytest.fixture(scope="module")
def live():
    with sandbox_cluster("gridengine") as cluster:
        yield cluster


@pytest.fixture
def site(live, request):
    recorder = Recorder("sge", request.node.originalname.removeprefix("test_"), live)
    yield recorder
    recorder.by_hand(
        'rm -f .sge_qstat .sge_request; qdel -u "$USER"; while [ -n "$(qstat)" ]; do sleep 1; done'
    )
    recorder.finish()


def ending(row):
    return row.state, row.reason, row.exit_code, row.signal


async def test_a_new_cell_has_accounting_but_no_file_yet(site):
    await site.submit(hold=True)
    assert await site.usage() == {}
    assert await site.executor.version(site.run) == "Grid Engine (SGE 8.1.9)"


async def test_each_way_of_ending_is_told_apart(site):
    fine, three, high = [await site.submit(f"exit {code}") for code in (0, 3, 137)]
    terminated = await site.submit("kill -TERM $$")
    late = await site.submit(SLEEP, resources={"walltime": "2s"})
    warned = await site.submit(SLEEP, sge={"hard": {"s_rt": 2}})
    rerun = await site.submit('[ "$RESTARTED" = 1 ] || exit 99')
    running, waiting = await site.submit(SLEEP), await site.submit(hold=True)
    await site.seen(running=[running])
    assert await site.control("cancel", running, waiting) == {}
    expected = {
        fine: ("ended", None, 0, None),
        three: ("ended", None, 3, None),
        high: ("ended", None, 137, None),
        terminated: ("ended", None, 143, 15),
        late: ("ended", "time_limit", 137, None),
        warned: ("ended", "time_limit", 138, 10),
        rerun: ("ended", None, 0, None),
        running: ("ended", None, 137, 9),
    }

    rows = await site.accounted(*expected)
    assert {job: ending(row) for job, row in rows.items()} == expected
    assert (rows[rerun].record.restarts, rows[fine].record.restarts) == (1, 0)
    (row,) = (await site.history())[waiting]
    assert (row.state, row.unless_started) == ("cancelled", True)

    doubts = [AccountingQuery(site.tag(three), None, 0), AccountingQuery(TAG, None, 0)]
    assert [row.native_id for row in await site.executor.history(site.run, doubts)] == [three]
    (row,) = await site.executor.history(site.run, [AccountingQuery(TAG, fine, 0)])
    assert row.exit_code is None, "the id was another job's"


async def test_each_way_of_waiting_and_running_is_told_apart(site):
    held, unlaunched = await site.submit(hold=True), await site.submit(folder="/no/such/folder")
    parked = await site.submit("exit 100")
    follower = await site.submit(f"#$ -hold_jid {held}\ntrue")
    too_big = await site.submit(sge={"hard": {"lic": 5}})
    needs = {"cpus_per_task": 2, "memory": "1G", "gpus": 2, "walltime": "26m"}
    running, suspended = await site.submit(SLEEP, account="chem", resources=needs), await site.submit(SLEEP)
    await site.seen(running=[running, suspended])
    site.by_hand(f"qmod -sj {suspended}; qhold {running}")

    rows = await site.seen(stuck=[unlaunched, parked], held=[held], suspended=[suspended], running=[running])
    assert "can't chdir to /no/such/folder" in rows[unlaunched].message
    assert "exit_status of job start = 100" in rows[parked].message
    assert (rows[follower].state, rows[follower].record.pending_reason[:13]) == ("queued", "waits for job")
    assert (rows[too_big].state, "lic" in rows[too_big].record.pending_reason) == ("queued", True)
    record = rows[running].record
    assert (record.native_state, record.queue, record.account, record.node_count) == (
        "hr",
        "all.q",
        "chem",
        1,
    )
    assert (record.cpus, record.gpus, record.memory_bytes, record.walltime_seconds) == (
        2,
        2,
        1024 * MIB,
        1560,
    )

    # The entry of a job that could not start has exit status 0.
    (row,) = (await site.history())[unlaunched]
    assert (row.exit_code, row.unless_started) == (None, True)
    for action in ("hold", "release", "cancel"):
        refused = await site.control(action, too_big, "999999")
        assert refused.keys() == {Target("999999")}
        assert "does not exist" in refused[Target("999999")]


async def test_times_are_right_for_a_login_that_keeps_local_time(site):
    site.profile = "export TZ=JST-9"
    waiting, ran = await site.submit(start_at="2036-07-01T07:00:00-05:00"), await site.submit()
    now = int((await site.run("date +%s")).stdout)

    record = (await site.poll())[waiting][0].record
    assert record.eligible_at == datetime(2036, 7, 1, 12, tzinfo=UTC)
    assert abs(record.submitted_at.timestamp() - now) < 60
    assert abs((await site.accounted(ran))[ran].record.ended_at.timestamp() - now) < 60


async def test_default_files_and_other_users_jobs_hide_nothing(site):
    site.by_hand("echo '-s r -u * -l lic=99' >.sge_qstat; echo '-now y -b y -C X' >.sge_request")
    job = await site.submit(hold=True, name="a <job_list> & 世界")
    # The same name, and an environment that no XML parser would take.
    site.by_hand(f"ODD=$'\\001\\351</JB_job_name>' qsub -h -v ODD -N {site.tag(job)}.x -b y true", "other")

    rows = await site.rows()
    assert {(row.native_id, row.tag) for row in rows} == {(job, site.tag(job))}
    assert rows[-1].state in ("held", "busy")
    assert "hpcsandboxother" in site.outputs[1].stdout
    site.by_hand('qdel -u "$USER"', "other")


async def test_each_task_of_an_array_has_its_own_state(site):
    script = f'[ "$SGE_TASK_ID" -gt 3 ] || exit "$((SGE_TASK_ID - 1))"; {SLEEP}'
    job = await site.submit(script, array={"start": 0, "end": 20, "step": 2, "max_running": 1})
    assert [site.last.submission.numbering.index(native) for native in (1, 21)] == [0, 20]
    await site.until(site.poll, lambda rows: by_index(rows[job])[5].state == "running")
    assert await site.control("cancel", Target(job, 9), Target(job, 13)) == {}
    assert await site.control("hold", Target(job, 7)) == {}

    tasks = {index: row.state for index, row in by_index((await site.poll())[job]).items()}
    assert tasks == {5: "running", 7: "held"} | dict.fromkeys((11, 15, 17, 19, 21), "queued")
    *ends, rest = (await site.history())[job]
    assert {index: row.exit_code for index, row in by_index(ends).items()} == {1: 0, 3: 2}
    assert (rest.state, rest.indexes, rest.unless_started) == ("cancelled", None, True)
    assert (await site.control("cancel", Target(job, 1), Target(job, 11))).keys() == {Target(job, 1)}


async def test_usage_matches_what_the_job_consumed(site):
    burn = "import time\nb = b'x' * (100 << 20)\nwhile time.process_time() < 2: pass\ntime.sleep(2)"
    write = f"dd if=/dev/zero of={FOLDER}/data.$JOB_ID bs=1M count=8 conv=fsync"
    job = await site.submit(f'python3 -c "{burn}"; {write}', resources={"cpus_per_task": 2, "memory": "1G"})
    await site.submit(hold=True)

    found = await site.until(site.usage, bool)
    assert found.keys() == {Target(job)}
    usage = found[Target(job)]
    assert 2 <= usage.cpu_seconds < 3 and usage.elapsed_seconds >= 4
    assert 100 * MIB < usage.rss_bytes.peak < 130 * MIB
    assert 8 * MIB <= usage.disk_written_bytes.peak < 9 * MIB
    assert (usage.allocated_cpus, usage.allocated_memory_bytes, usage.energy_joules) == (2, 1024 * MIB, None)


async def test_a_refused_update_says_why_and_changes_nothing(site):
    waiting, running = await site.submit(hold=True, resources={"walltime": "20m"}), await site.submit(SLEEP)
    before = (await site.seen(running=[running]))[waiting].record
    with pytest.raises(Refusal, match='unknown queue "nope"'):
        await site.update(waiting, queue="nope", resources={"walltime": "5m"})
    # qalter would accept this, and the job would keep its limit.
    with pytest.raises(Refusal, match="once a job has started"):
        await site.update(running, resources={"walltime": "5m"})
    assert (await site.poll())[waiting][0].record == before


async def test_a_qmaster_that_is_down_never_looks_empty(site):
    job = await site.submit(hold=True)
    with site.controller_stopped():
        receipt = await site.offer()
        assert isinstance(receipt, Deferred) and receipt.down
        for ask in (
            site.poll(),
            site.control("cancel", job),
            site.control("hold", job),
            site.update(job, queue="q"),
        ):
            with pytest.raises(SchedulerError):
                await ask
        site.by_hand("echo '-l lic=1' >.sge_qstat")
        with pytest.raises(SchedulerError):
            await site.poll()
