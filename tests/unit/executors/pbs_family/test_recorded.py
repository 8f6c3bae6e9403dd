"""What OpenPBS and Torque must do alike, on recordings of each."""

from datetime import UTC, datetime

import pytest

from broker.executors.interface import AccountingQuery, Deferred, Rejected, SchedulerError, Target
from broker.jobs.evidence import Exit, SchedulerState
from broker.messages.states import Refusal
from tests.unit.executors.pbs_family.outcomes import outcome
from tests.unit.executors.pbs_family.recorder import LOG_DIR, played
from tests.unit.executors.recorder import PREFIX, by_index, executor

FOREVER = "sleep 600"
LATER = "2035-06-01T12:00:30+05:30"


@pytest.fixture(params=["pbs", "torque"], ids=["on_pbs", "on_torque"])
def site(request):
    with played(request.param, request) as site:
        yield site


async def test_each_way_of_ending_is_told_apart(site):
    fine, three, high = [await site.submit(f"exit {code}") for code in (0, 3, 137)]
    late = await site.submit("trap 'exit 0' TERM; sleep 600 & wait", resources={"walltime": "2s"})
    running, signalled = await site.submit(FOREVER), await site.submit(FOREVER)
    waiting = await site.submit(hold=True)
    await site.seen(running=[running, signalled], held=[waiting])
    assert await site.control("cancel", running, waiting) == {}
    site.admin(f"qsig -s USR1 {signalled}")
    rows = await site.seen(over=site.plans)

    stopped = Exit(0, 0, told_to_stop=True)
    assert outcome(rows[fine], Exit(0, 0)) == ("completed", None, 0)
    assert outcome(rows[three], Exit(3, 0)) == ("failed", "exit_code", 3)
    assert outcome(rows[high], Exit(137, 0)) == ("failed", "exit_code", 137)
    assert outcome(rows[late], stopped) == ("failed", "time_limit", None)
    assert outcome(rows[running], stopped) == ("cancelled", None, None)
    assert outcome(rows[signalled])[::2] == ("failed", 138)
    assert outcome(rows[waiting], started=False) == ("cancelled", None, None)
    assert [rows[job].exit_code for job in (fine, three, high, late)] == [0, 3, 137, None]
    assert rows[waiting].usage is None and rows[waiting].record.started_at is None


async def test_a_time_limit_is_known_where_the_server_forgets_jobs(site):
    short = {"walltime": "2s"}
    with site.forgetful():
        late, failed = await site.submit(FOREVER, resources=short), await site.submit("exit 3")
        script = f'[ "{site.executor.job_shell.index}" = 0 ] || {FOREVER}'
        array = await site.submit(script, resources=short, array={"end": 1})
        await site.until(site.poll, lambda rows: not any(rows.values()))
        rows = await site.executor.history(site.run, site.queries(late, failed, array))

    assert {(row.native_id, row.indexes) for row in rows} == {(late, None), (array, (1,))}
    for row in rows:
        assert outcome(row, Exit(0, 0, told_to_stop=True)) == ("failed", "time_limit", None)
        assert "exceeded limit 2" in row.message


async def test_a_rerun_hides_its_stale_exit_status(site):
    job, deleted = await site.submit(FOREVER, requeue=True), await site.submit(FOREVER, requeue=True)
    await site.seen(running=[job, deleted])
    site.admin(f"qsig -s suspend {job}")
    await site.seen(suspended=[job])
    site.admin(f"qsig -s resume {job}")
    with site.setting("scheduling", "false", "true"):
        site.admin(f"qrerun {job} {deleted}")
        row = (await site.seen(queued=[job, deleted]))[job]
        assert (row.exit_code, row.record.nodes, row.record.started_at) == (None, None, None)
        await site.control("cancel", deleted)
    rows = await site.seen(running=[job], cancelled=[deleted])
    assert (rows[job].exit_code, rows[job].reason, rows[job].record.restarts) == (None, None, 1)


async def test_waiting_is_queued_unless_someone_holds_it(site):
    parent = await site.submit("exit 1", hold=True)
    child = await site.submit(f"#PBS -W depend=afterok:{parent}\ntrue")
    later, stopped = await site.submit(start_at=LATER), await site.submit(start_at=LATER)
    site.admin(f"qhold -h s {stopped}")
    rows = await site.seen(held=[parent, stopped], queued=[child, later])
    assert parent in rows[child].record.pending_reason
    assert rows[later].record.pending_reason == "waiting for its start time"
    assert await site.control("release", parent) == {}
    rows = await site.seen(over=[parent, child])
    assert outcome(rows[child], started=False) == ("cancelled", "dependency", None)


async def test_control_names_each_job_that_it_refuses(site):
    done, job = await site.submit(), await site.submit(start_at=LATER)
    unknown = "99999." + job.partition(".")[2]
    await site.seen(over=[done], queued=[job])
    for action, state in (
        ("hold", "held"),
        ("release", "queued"),
        ("release", "queued"),
        ("cancel", "cancelled"),
    ):
        refused = await site.control(action, unknown, job, done)
        assert set(refused) == {Target(unknown), Target(done)}
        assert "Unknown Job" in refused[Target(unknown)] or "nonexistent" in refused[Target(unknown)]
        await site.seen(**{state: [job]})


async def test_an_array_has_a_result_for_each_task(site):
    index = site.executor.job_shell.index
    script = f'case "{index}" in 2) exit 5;; 4) sleep 600;; esac'
    array = await site.submit(script, array={"start": 0, "end": 10, "step": 2, "max_running": 1}, hold=True)

    async def tasks():
        return by_index((await site.poll())[array])

    async def reach(*states):
        wanted = dict(zip(range(0, 11, 2), states, strict=True))
        return await site.until(tasks, lambda rows: {i: row.state for i, row in rows.items()} == wanted)

    await reach(*["held"] * 6)
    assert await site.control("release", array) == {}
    rows = await reach("ended", "ended", "running", "queued", "queued", "queued")
    assert outcome(rows[0], Exit(0, 0)) == ("completed", None, 0)
    assert outcome(rows[2], Exit(5, 0)) == ("failed", "exit_code", 5)
    assert await site.control("cancel", Target(array, 8)) == {}
    assert await site.control("hold", array) == {}
    rows = await reach("ended", "ended", "running", "held", "cancelled", "held")
    assert outcome(rows[8], started=False) == ("cancelled", None, None)
    assert await site.control("release", array) == {}
    assert await site.control("cancel", Target(array, 4)) == {}
    rows = await reach("ended", "ended", "cancelled", "ended", "cancelled", "ended")
    assert [rows[i].exit_code for i in (0, 2, 6, 10)] == [0, 5, 0, 0]
    used = await site.executor.usage(site.run, site.queries(array))
    assert set(used) == {Target(array, i) for i in (0, 2, 4, 6, 10)}


async def test_cancelling_an_array_keeps_finished_tasks_as_they_were(site):
    script = f'[ "{site.executor.job_shell.index}" = 0 ] || sleep 600'
    array = await site.submit(script, array={"end": 2, "max_running": 1})
    untouched = await site.submit(array={"end": 1}, hold=True)
    await site.until(
        site.poll,
        lambda rows: (task := by_index(rows[array]).get(1)) and task.state is SchedulerState.RUNNING,
    )
    assert await site.control("cancel", array, untouched) == {}
    rows = await site.until(site.poll, lambda rows: all(row.over for row in rows[array] + rows[untouched]))
    tasks = by_index(rows[array])
    assert outcome(tasks[0], Exit(0, 0)) == ("completed", None, 0)
    assert outcome(tasks[1])[0] == outcome(tasks[2], started=False)[0] == "cancelled"
    assert [outcome(row, started=False)[0] for row in rows[untouched]] == ["cancelled"] * 2


async def test_a_job_learns_the_id_that_qsub_printed(site):
    shell = site.executor.job_shell
    script = f"/bin/sh -c 'echo \"{shell.native_id} {shell.own_id} {shell.index}\"' >>{LOG_DIR}/ids"
    await site.run(f"rm -f {LOG_DIR}/ids")
    plain, one = await site.submit(script), await site.submit(script, array={"start": 7, "end": 7})
    two = await site.submit(f"#PBS {'-J' if site.scheduler == 'pbs' else '-t'} 3-4\n{script}")
    rows = await site.until(
        site.poll, lambda rows: sum(row.over for found in rows.values() for row in found) == 4
    )
    assert (list(by_index(rows[one])), list(by_index(rows[two]))) == ([7], [3, 4])
    lines = (await site.run(f"cat {LOG_DIR}/ids")).stdout.splitlines()
    runs = ((plain, ""), (one, 7), (two, 3), (two, 4))
    assert sorted(lines) == sorted(f"{job} {job.split('.')[0].rstrip('[]')} {index}" for job, index in runs)


async def test_the_record_and_usage_match_a_known_load(site):
    burn = "import time; x = b'x' * (200 << 20)\nwhile time.process_time() < 4: pass\ntime.sleep(12)"
    resources = {"nodes": 2, "tasks_per_node": 2, "cpus_per_task": 3, "memory": "1G", "walltime": "10m"}
    before = int((await site.run("date +%s")).stdout)
    job = await site.submit(
        f'python3 -c "{burn}"', resources=resources, account="a b", priority=-5, queue="route"
    )
    gpu = await site.submit(resources={"gpus": 2})
    rows = await site.seen(over=[job, gpu])
    record = rows[job].record
    assert (record.queue, record.account, record.priority, record.restarts) == ("short", "a b", -5, 0)
    assert (record.node_count, len(record.nodes.split(",")), record.cpus, record.gpus) == (2, 2, 12, None)
    assert (record.memory_bytes, record.walltime_seconds) == (2 << 30, 600)
    assert 0 <= record.submitted_at.timestamp() - before < 30
    assert record.submitted_at <= record.eligible_at <= record.started_at < record.ended_at
    assert (rows[gpu].record.gpus, rows[gpu].record.nodes) == (2, "gpu01")
    used = (await site.executor.usage(site.run, site.queries(job)))[Target(job)]
    assert used == rows[job].usage
    assert 3 <= used.cpu_seconds <= 5 and 15 <= used.elapsed_seconds < 60 and used.allocated_cpus == 12
    assert 200 << 20 <= used.rss_bytes.peak < 260 << 20
    assert (used.user_cpu_seconds, used.energy_joules) == (None, None)


async def test_fields_win_over_directives_and_the_rest_still_count(site):
    directives = (
        "#PBS -z -N theirs -A theirs -q closed -p 9\n#PBS -l walltime=5:00,cput=60 -W block=true -r y\n"
    )
    job = await site.submit(
        directives + "#PBS -a 203001010000\ntrue",
        name="-é $(x)/y",
        queue="short",
        resources={"walltime": "90s"},
        start_at=LATER,
        requeue=False,
        mail={"to": "ops@example.org", "on": ["begin", "fail"]},
    )
    shown = await site.shown(job)
    assert (shown["Job_Name"], shown["Account_Name"], shown["queue"]) == ("_____x__y", "theirs", "short")
    assert (shown["Resource_List.walltime"], shown["Resource_List.cput"]) == ("00:01:30", "00:01:00")
    assert (shown["Priority"], shown["Rerunable"], shown["Mail_Users"]) == ("9", "False", "ops@example.org")
    assert set(shown["Mail_Points"]) >= set("ab")
    start = (await site.run(f"TZ=UTC0 qstat -f {job} | grep 'Execution_Time = '")).stdout
    assert start.split(" = ")[1].strip() == datetime.fromisoformat(LATER).astimezone(UTC).ctime()


async def test_an_update_changes_only_what_it_names(site):
    resources = {"nodes": 2, "tasks_per_node": 2, "cpus_per_task": 2, "memory": "1G", "walltime": "2h"}
    job = await site.submit("#PBS -l cput=60\ntrue", resources=resources, hold=True)

    async def now():
        record = (await site.seen(held=[job]))[job].record
        return (
            record.node_count,
            record.cpus,
            record.memory_bytes >> 30,
            record.walltime_seconds,
            record.queue,
        )

    usual = (await now())[-1]
    await site.update(job, resources={"nodes": 3})
    assert await now() == (3, 12, 3, 7200, usual)
    await site.update(job, resources={"tasks_per_node": 4, "walltime": "20m"}, queue="short")
    assert await now() == (3, 24, 3, 1200, "short")
    await site.update(job, resources={"walltime": "3h"}, queue=usual)
    assert await now() == (3, 24, 3, 10800, usual)
    with pytest.raises(Refusal, match="Unknown queue"):
        await site.update(job, resources={"walltime": "1m"}, queue="nowhere")
    with pytest.raises(Refusal, match="limits"):
        await site.update(job, resources={"walltime": "100h"})
    assert await now() == (3, 24, 3, 10800, usual)
    assert (await site.shown(job))["Resource_List.cput"] == "00:01:00"


async def test_the_scheduler_decides_on_updates_after_the_start(site):
    job, done = await site.submit(FOREVER, resources={"walltime": "10m"}), await site.submit()
    array = await site.submit(array={"end": 1}, hold=True)
    await site.seen(running=[job], over=[done], held=[array])
    await site.update(job, resources={"walltime": "5m"})
    await site.update(array, resources={"walltime": "5m", "cpus_per_task": 2})
    for target, changes, words in (
        (job, {"walltime": "1h"}, "Unauthorized Request"),
        (job, {"nodes": 2}, "Cannot modify attribute while job running"),
        (job, {"tasks_per_core": 1}, "changes.resources.tasks_per_core"),
        (done, {"walltime": "1m"}, "finished|no waiting or running job"),
    ):
        with pytest.raises(Refusal, match=words):
            await site.update(target, resources=changes)
    rows = await site.seen(running=[job], held=[array])
    assert rows[job].record.walltime_seconds == rows[array].record.walltime_seconds == 300
    assert rows[array].record.cpus == 2


async def test_refusals_are_final_or_temporary(site):
    for fields, words in (
        ({"queue": "nowhere"}, "Unknown queue"),
        ({"queue": "short", "resources": {"walltime": "2h"}}, "resource limits"),
        ({"script": "#PBS -l nosuch=1\ntrue"}, "Unknown resource"),
        ({"script": "#PBS -l walltime=1-00:00:00\ntrue"}, "Illegal attribute"),
        ({"script": "#PBS -p 5000\ntrue"}, "illegal -p value"),
        ({"script": "#PBS -W group_list=nosuch\ntrue"}, "Bad GID"),
    ):
        receipt = await site.offer(**fields)
        assert isinstance(receipt, Rejected) and words in receipt.message and "usage" not in receipt.message
    receipt = await site.offer(queue="closed")
    assert isinstance(receipt, Deferred) and not receipt.down


async def test_a_server_that_is_down_never_looks_empty(site):
    job = await site.submit(hold=True)
    with site.controller_stopped():
        receipt = await site.offer()
        assert isinstance(receipt, Deferred) and receipt.down
        for ask in (
            site.poll,
            lambda: site.executor.usage(site.run, site.queries(job)),
            lambda: site.control("cancel", job),
            lambda: site.control("hold", job),
            lambda: site.update(job, resources={"walltime": "1m"}),
        ):
            with pytest.raises(SchedulerError, match="connect"):
                await ask()
    await site.seen(held=[job])


async def test_jobs_in_doubt_are_found_by_tag(site):
    since = int((await site.run("date +%s")).stdout)
    jobs = [await site.submit(), await site.submit(array={"end": 1}), await site.submit(hold=True)]
    await site.seen(over=jobs[:2])
    tags = {site.tag(job): job for job in jobs}
    rows = await site.executor.queue(site.run, PREFIX, [])
    rows += await site.executor.history(
        site.run, [AccountingQuery(tag, None, since) for tag in [*tags, PREFIX + "f" * 16]]
    )
    assert {row.tag: row.native_id for row in rows} == tags
    assert await site.executor.queue(site.run, "b-other-", []) == []


async def test_jobs_made_by_hand_neither_spoil_nor_forge_rows(site):
    job = await site.submit(f"export -p | grep PBS_ >{LOG_DIR}/env")
    await site.seen(over=[job])
    # As if the script had submitted a job of its own.
    inherit = f"bash -c '. {LOG_DIR}/env; echo true | qsub -V -h -o /dev/null'"
    assert (await site.run(inherit)).status == 0
    tag = site.tag(job)
    forged = f"x\nJob Id: {job}\n    job_state = F\n</Job><Job><Job_Id>{job}</Job_Id>\nstatus 1\nend\n"
    made = await site.run(
        f"export A='{forged}' B=\"$(printf '\\001\\377')\" C=nan D='\\'; "
        f"echo true | qsub -h -N {tag}.log -v A,B,C,D; echo true | qsub -h -N 000 -A {LOG_DIR}/{tag}.log"
    )
    assert made.stdout.count("\n") == 2
    rows = await site.poll()
    assert [(row.state, row.exit_code) for row in rows[job]] == [(SchedulerState.ENDED, 0)]


async def test_pbs_and_torque_each_recognise_only_their_own_version(site):
    answer = await site.run("qstat --version")

    async def same(command):
        assert command == "qstat --version"
        return answer

    versions = {name: await executor(name).version(same) for name in ("pbs", "torque")}
    assert versions.pop(site.scheduler) in ("PBS 23.06.06", "Torque 6.1.3")
    assert list(versions.values()) == [None]
