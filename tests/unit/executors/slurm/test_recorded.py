"""The executor's own exchanges with each version of Slurm."""

import re
import shlex
from datetime import UTC, datetime

import pytest

from broker.executors.interface import AccountingQuery, CommandResult, Deferred, SchedulerError, Target
from broker.messages.states import Refusal
from tests.unit.executors.recorder import PREFIX, TAG, answering, by_index

MIB = 1024**2
SLEEP = "sleep 600"
LATER = datetime(2036, 7, 1, 12, tzinfo=UTC)


def ending(row):
    return row.state, row.reason, row.exit_code, row.signal


async def test_each_way_of_ending_is_told_apart(site):
    fine, three, high = [await site.submit(f"exit {code}") for code in (0, 3, 137)]
    killed = await site.submit("kill -9 $$")
    late = await site.submit(SLEEP, resources={"walltime": "1m"}, slurm={"nodelist": "n1"})
    unlaunched = await site.submit(folder="/proc/no/such/folder")
    stranded = await site.submit(SLEEP, requeue=False, slurm={"nodelist": "n3"})
    running = await site.submit(SLEEP, slurm={"nodelist": "n1"})
    waiting = await site.submit(hold=True)
    await site.seen(running=[running, stranded], ended=[fine, three, high, killed, unlaunched])
    assert await site.control("cancel", running, waiting) == {}
    site.admin("scontrol update NodeName=n3 State=DOWN Reason=test")
    expected = {
        fine: ("ended", None, 0, None),
        three: ("ended", None, 3, None),
        high: ("ended", None, 137, None),
        killed: ("ended", None, None, 9),
        late: ("ended", "time_limit", None, None),
        unlaunched: ("ended", "launch_failure", None, None),
        stranded: ("ended", "node_failure", None, None),
        running: ("cancelled", None, None, None),
        waiting: ("cancelled", None, None, None),
    }

    rows = await site.seen(ended=[late, stranded], cancelled=[running, waiting])
    site.admin("scontrol update NodeName=n3 State=RESUME || true")
    assert {job: ending(row) for job, row in rows.items()} == expected
    assert rows[waiting].record.started_at is None

    # sacct shows 0:0 for a time limit, a cancel and a dead node, and before 26.05, 9:0 for exit 137.
    rows = await site.accounted(*expected)
    expected[high] = ("ended", None, 137 if site.version == "26.05" else 9, None)
    assert {job: ending(row) for job, row in rows.items()} == expected
    assert all(row.tag == site.tag(job) for job, row in rows.items())


async def test_each_way_of_waiting_and_running_is_told_apart(site):
    failed = await site.submit("exit 1")
    doomed = await site.submit(slurm={"dependency": f"afterok:{failed}"})
    held, blocked = await site.submit(hold=True), await site.submit(start_at="2036-07-01T12:00:00Z")
    too_long = await site.submit(queue="short", resources={"walltime": "2h"})
    needs = {"cpus_per_task": 2, "memory": "1G", "gpus": 1, "walltime": "26m"}
    running = await site.submit(SLEEP, account="chem", qos="high", resources=needs)
    suspended, requeued = await site.submit(SLEEP), await site.submit(SLEEP)
    await site.seen(running=[running, suspended, requeued])
    site.admin(f"scontrol suspend {suspended}; scontrol hold {blocked}; scontrol requeuehold {requeued}")

    rows = await site.seen(stuck=[doomed], held=[held, blocked, requeued], suspended=[suspended])
    assert rows[doomed].reason == "dependency"
    assert (rows[too_long].state, rows[too_long].record.pending_reason) == ("queued", "PartitionTimeLimit")
    assert (rows[requeued].record.restarts, rows[requeued].record.started_at) == (1, None)
    record = rows[running].record
    assert (record.queue, record.account, record.qos, record.nodes) == ("batch", "chem", "high", "n1")
    assert (record.cpus, record.gpus, record.memory_bytes, record.walltime_seconds) == (
        2,
        1,
        1024 * MIB,
        1560,
    )
    assert record.submitted_at <= record.eligible_at <= record.started_at
    assert record.ended_at is None

    refused = await site.control("release", held, blocked, failed, "999999")
    assert refused == {
        Target(blocked): "Access/permission denied",
        Target(failed): "Job has already finished",
        Target("999999"): "Invalid job id specified",
    }
    assert (await site.control("cancel", running, failed, "999999")).keys() == {
        Target(failed),
        Target("999999"),
    }


async def test_a_login_that_hides_jobs_and_keeps_local_time_changes_no_row(site):
    site.profile = (
        "export TZ=JST-9 SLURM_TIME_FORMAT=relative SQUEUE_PARTITION=short SQUEUE_STATES=R SQUEUE_NAMES=other"
        " SQUEUE_USERS=root SBATCH_ARRAY_INX=1-3 SCANCEL_STATE=RUNNING SCANCEL_NAME=other"
    )
    site.admin("scontrol create PartitionName=unlisted Nodes=ALL Hidden=YES")
    job = await site.submit(queue="unlisted", start_at="2036-07-01T07:00:00-05:00")
    now = int((await site.run("date +%s")).stdout)

    (row,) = (await site.poll())[job]
    assert (row.state, row.indexes, row.record.eligible_at) == ("queued", None, LATER)
    assert abs(row.record.submitted_at.timestamp() - now) < 60
    assert await site.control("cancel", job) == {}
    assert (await site.accounted(job))[job].record.submitted_at == row.record.submitted_at


async def test_names_and_comments_forge_no_rows(site):
    victim = await site.submit(hold=True)
    forged = "\x1f".join([victim, "N/A", "N/A", "COMPLETED", "0"]) + f"|{site.tag(victim)}"
    text = f"x\n{forged}\n --parsable --ignore-pbs --input=/slurm.{site.tag(victim)}.job.log 世界"
    forger = await site.submit("exit 3", name=text, slurm={"comment": text})
    renamed = await site.submit(hold=True)
    site.by_hand(f"scontrol update JobId={renamed} Comment=mine JobName=mine")
    site.by_hand("sbatch --hold --output=/dev/null --wrap=true --comment='not from\nthe broker'")

    rows = await site.until(site.rows, lambda rows: any(row.over for row in rows))
    assert sorted((row.native_id, row.tag, row.state) for row in rows) == [
        (victim, site.tag(victim), "held"),
        (forger, site.tag(forger), "ended"),
        (renamed, site.tag(renamed), "held"),
    ]
    rows = await site.until(site.history, lambda rows: rows[forger] and rows[forger][0].tag)
    assert (rows[forger][0].tag, rows[forger][0].exit_code, rows[victim]) == (site.tag(forger), 3, [])


async def test_a_damaged_answer_is_reported_and_ends_no_job(site):
    first, second = await site.submit("exit 3"), await site.submit("exit 4")
    await site.seen(ended=[first, second])
    await site.accounted(first, second)
    polled, accounted = (output.stdout for output in site.outputs[-2:])

    async def queue(output):
        return {row.native_id: row.state for row in await site.executor.queue(answering(output), PREFIX, [])}

    status = "768" if site.version == "22.05" else "3:0"
    assert await queue(polled.replace(f"\x1f{status}\x1f", "\x1f?\x1f")) == {first: "busy", second: "ended"}
    assert site.complaints(f"{first}|N/A|N/A|FAILED|?|") == ["squeue"]
    assert await queue(polled.replace("FAILED", "NEW_STATE")) == {first: "busy", second: "busy"}
    assert site.complaints("|NEW_STATE|") == ["squeue", "squeue"]
    assert await queue(polled.replace(f"\n{first}\x1f", "\nx\x1f")) == {"": "busy", second: "ended"}
    assert site.complaints("x|N/A|N/A|FAILED") == ["squeue"]
    assert await queue(re.sub(r"\b1\d{9}\b", "today", polled)) == {first: "busy", second: "busy"}
    assert site.complaints("|today|") == ["squeue", "squeue"]
    for broken in ("", polled[:-20], polled[:-200], CommandResult(1, polled, "error")):
        with pytest.raises(SchedulerError):
            await queue(broken)
    assert site.complaints() == ["squeue"] * 3

    for old, new in (("FAILED", "NEW_STATE"), ("~3:0~", "~three~")):
        rows = await site.executor.history(answering(accounted.replace(old, new, 1)), site.queries())
        assert [row.native_id for row in rows] == [second]
        assert site.complaints(new.strip("~")) == ["sacct"]

    unreadable = accounted.replace(f"\n{first}~", "\n?~")
    rows = await site.executor.history(answering(unreadable), site.queries())
    assert [row.native_id for row in rows] == [second]
    assert site.complaints("?|FAILED|") == ["sacct"]
    for broken in ("", accounted[:-20], unreadable):
        with pytest.raises(SchedulerError):
            await site.executor.history(answering(broken), [AccountingQuery(site.tag(first), None, 0)])
    assert site.complaints() == ["sacct"] * 3


async def test_a_job_that_a_federation_gave_to_another_cluster_has_not_ended(site):
    """The sandbox has no federation, so its answers are edited to say REVOKED, as Slurm's source would."""
    job = await site.submit("exit 3")
    await site.seen(ended=[job])
    await site.accounted(job)
    polled, accounted = (output.stdout for output in site.outputs[-2:])

    def revoked(answer, *, with_sibling):
        heading, row = answer.split("\n", 1)
        return answering(f"{heading}\n{row * with_sibling}{row.replace('FAILED', 'REVOKED')}")

    (row,) = await site.executor.queue(revoked(polled, with_sibling=False), PREFIX, [])
    assert row.state == "busy"
    assert await site.executor.history(revoked(accounted, with_sibling=False), site.queries()) == []
    rows = await site.executor.queue(revoked(polled, with_sibling=True), PREFIX, [])
    assert rows[-1].exit_code == 3
    (row,) = await site.executor.history(revoked(accounted, with_sibling=True), site.queries())
    assert row.exit_code == 3


async def test_a_followed_id_is_listed_even_without_a_tag(site):
    followed, _ = [
        (await site.run("sbatch --parsable --hold --output=/dev/null --wrap=true")).stdout.strip()
        for _ in range(2)
    ]
    (row,) = await site.executor.queue(site.run, PREFIX, [followed])
    assert (row.native_id, row.tag, row.state) == (followed, None, "held")
    assert row.record.submitted_at


async def test_the_version_has_been_tried(site):
    version = await site.executor.version(site.run)
    assert version.startswith(f"Slurm {site.version}.") and version.startswith(site.executor.tried_versions)
    assert await site.executor.version(answering(CommandResult(127, "", "sh: 1: sbatch: not found"))) is None


async def test_accounting_finds_a_job_by_tag_and_not_by_a_reused_id(site):
    ran, never_eligible = await site.submit(), await site.submit(hold=True)
    await site.control("cancel", never_eligible)
    await site.accounted(ran, never_eligible)

    doubts = [AccountingQuery(tag, None, 0) for tag in (site.tag(ran), site.tag(never_eligible), TAG)]
    rows = await site.executor.history(site.run, doubts)
    assert {row.tag: row.native_id for row in rows} == {site.tag(job): job for job in (ran, never_eligible)}
    assert await site.executor.history(site.run, [AccountingQuery(TAG, ran, 0)]) == []


async def test_each_task_of_an_array_has_its_own_state(site):
    script = f'[ "$SLURM_ARRAY_TASK_ID" -gt 2 ] || exit "$SLURM_ARRAY_TASK_ID"; {SLEEP}'
    job = await site.submit(script, array={"start": 0, "end": 400, "step": 2, "max_running": 1})
    await site.until(site.poll, lambda rows: by_index(rows[job])[4].state == "running")
    # So many gaps that squeue would cut the list short by default.
    dropped = range(8, 400, 8)
    assert await site.control("cancel", *(Target(job, index) for index in dropped)) == {}

    rows = (await site.poll())[job]
    tasks = by_index(rows)
    assert len(rows) == 4
    assert tasks.keys() == set(range(0, 401, 2)) - set(dropped)
    assert [tasks[index].state for index in (0, 2, 4, 6, 400)] == [
        "ended",
        "ended",
        "running",
        "queued",
        "queued",
    ]
    assert (tasks[0].exit_code, tasks[2].exit_code) == (0, 2)

    *ends, rest = (await site.until(site.history, lambda rows: 2 in by_index(rows[job])))[job]
    assert {index: row.exit_code for index, row in by_index(ends).items()} == {0: 0, 2: 2}
    assert (rest.state, rest.indexes, rest.unless_started) == ("cancelled", None, True)


async def test_a_signal_reaches_a_task_once_while_others_wait(site):
    script = "trap 'echo got >>$HOME/signals' USR1; : >$HOME/signals; while :; do sleep 0.1; done"
    job = await site.submit(script, array={"start": 0, "end": 3, "max_running": 1})
    waiting, ended = await site.submit(hold=True), await site.submit()
    await site.seen(ended=[ended])
    site.by_hand("until [ -e signals ]; do sleep 0.1; done")

    async def signal(target):
        return await site.run(shlex.join(site.executor.signal_command(target, "USR1")))

    assert await signal(Target(job, 0)) == CommandResult(0, "", "")
    # Left alone, scancel would send it again after five seconds.
    assert (await site.run("sleep 7; cat signals")).stdout == "got\n"
    for other, words in ((waiting, "transitional state"), (ended, "Invalid job id|already completing")):
        output = await signal(Target(other))
        assert output.status and re.search(words, output.words)


async def test_a_heterogeneous_job_is_one_job(site):
    job = await site.submit(f"#SBATCH -n1 -w n1\n#SBATCH hetjob\n#SBATCH -n2 -w n2\n{SLEEP}")
    (row,) = await site.until(site.rows, lambda rows: rows[0].state == "running")
    assert (row.native_id, row.record.cpus, row.record.nodes) == (job, 3, "n1,n2")
    await site.control("cancel", job)
    usage = await site.until(site.usage, bool)
    assert usage[Target(job)].allocated_cpus == 3


async def test_usage_matches_what_the_job_consumed(site):
    burn = "import time\nb = b'x' * (100 << 20)\nwhile time.process_time() < 2: pass\ntime.sleep(2)"
    needs = {"nodes": 2, "tasks": 2, "memory": "300M"}
    job = await site.submit(f'srun python3 -c "{burn}"', resources=needs)
    never_ran, still_running = await site.submit(hold=True), await site.submit(SLEEP)
    await site.control("cancel", never_ran)

    found = await site.until(site.usage, lambda found: Target(job) in found)
    assert Target(still_running) not in found
    idle = found[Target(never_ran)]
    assert (idle.requested_cpus, idle.elapsed_seconds, idle.cpu_seconds, idle.rss_bytes) == (
        1,
        None,
        None,
        None,
    )
    usage = found[Target(job)]
    assert 4 <= usage.cpu_seconds < 5
    assert usage.user_cpu_seconds + usage.system_cpu_seconds == pytest.approx(usage.cpu_seconds, abs=0.01)
    assert (usage.allocated_cpus, usage.allocated_memory_bytes, usage.energy_joules) == (2, 600 * MIB, None)
    batch, step = usage.steps
    assert (batch.step, step.step, usage.rss_bytes) == ("batch", "0", step.rss_bytes)
    assert 100 * MIB < step.rss_bytes.average <= step.rss_bytes.peak < 130 * MIB
    assert (step.rss_bytes.peak_node, step.rss_bytes.peak_task) in (("n1", 0), ("n2", 1))

    damaged = re.sub(r"\bmem=\d+,", "mem=lots,", site.outputs[-1].stdout)
    await site.executor.usage(answering(damaged), site.queries())
    assert set(site.complaints("mem=lots")) == {"sacct"}


async def test_usage_waits_for_the_rest_of_a_short_jobs_row(site):
    async def fresh():
        site.offers = 0
        job = await site.submit()
        site.plans = {job: site.last}
        site.by_hand(f"until sacct -nj {job} | grep -q COMPLETED; do sleep 0.05; done")
        return job, await site.usage()

    # Later versions store a job's start before its end.
    if site.version == "22.05":
        job, found = await site.until(fresh, lambda _: "sbatch" not in site.outputs[-1].stdout)
        assert "COMPLETED" in site.outputs[-1].stdout and found == {}
    else:
        job, _ = await fresh()
    assert (await site.until(site.usage, bool))[Target(job)].requested_cpus == 1


async def test_a_refused_update_changes_nothing(site):
    job = await site.submit(hold=True, resources={"walltime": "20m"})
    before = (await site.poll())[job][0].record
    with pytest.raises(Refusal, match="Invalid qos"):
        await site.update(job, queue="short", qos="nope", resources={"walltime": "10m"})
    with pytest.raises(Refusal, match="Access/permission denied"):
        await site.update(job, queue="short", resources={"tasks_per_node": 2})
    assert (await site.poll())[job][0].record == before


async def test_a_controller_that_is_down_never_looks_empty(site):
    job = await site.submit(hold=True)
    with site.controller_stopped():
        receipt = await site.offer()
        assert isinstance(receipt, Deferred) and receipt.down
        for ask in (
            site.poll(),
            site.control("cancel", job),
            site.control("hold", job),
            site.update(job, qos="high"),
        ):
            with pytest.raises(SchedulerError, match=r"Unable to contact|Unexpected message"):
                await ask
