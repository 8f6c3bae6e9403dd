"""The real runner of pools, under both common shells."""

import os
from contextlib import ExitStack
from pathlib import Path
from signal import Signals

import pytest

from broker.jobs.model import BROKER
from broker.jobs.runner_records import Began, Declined, Exited, Key, Left, Signalled, Started
from broker.messages.job import Array
from broker.spool import job_output, packing, pools, runner_log, values
from broker.spool.pools import Lock
from tests.support.local_pool import SHELLS, LocalPool
from tests.support.waiting import until

pytestmark = pytest.mark.side_by_side("new_pool")
in_each_shell = pytest.mark.parametrize("shell", SHELLS)

# A job that runs until the test lets it go. It leaves its own process id, and that of a child.
WAITS = "sleep 300 & echo $$ $! >$HPC_JOB_ID.pids; until [ -e $HPC_JOB_ID.go ]; do sleep 0.05; done"


@pytest.fixture(scope="module")
def new_pool(tmp_path_factory):
    """Makes a pool, by default in a home of its own. Its runner lasts until the last test has ended."""

    def make(shell, home=None):
        pool = LocalPool(home or tmp_path_factory.mktemp("pool"), shell)
        stack.callback(pool.kill)
        return pool

    with ExitStack() as stack:
        yield make


async def pids(pool, name):
    file = pool.home / f"{name}.pids"
    return list(map(int, (await until(lambda: file.exists() and file.read_text())).split()))


async def gone(processes):
    def lives(pid):
        try:
            return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
        except OSError:
            return False

    await until(lambda: not any(map(lives, processes)), "the processes to end")


@in_each_shell
async def test_a_job_keeps_all_that_it_has_outside_a_pool(new_pool, shell):
    pool = new_pool(shell)
    pool.start()
    odd = "a 'b' $(c) \\ \né世"
    script = 'printf "%s|" "$V" "$1" "$PWD" $SLURM_CPUS_PER_TASK; echo oops >&2; echo 5 >$HPC_RESULT; exit 3'
    shown = "#SBATCH -o %j.txt\necho $HPC_ARRAY_INDEX $SLURM_ARRAY_TASK_ID; ls /proc/self/fd"
    plain, two, nine, busy, signals = await pool.run(
        pool.job(script, "plain", env={"V": odd}, args=[odd], workdir=None, cpus=2),
        pool.job(shown, "array", array=Array(indexes=[2, 9])),
        pool.job("#!/bin/sh\nuntil [ $(cut -d' ' -f14 /proc/$$/stat) -ge 10 ]; do seq 9999 | cat; "
                 "i=0; while [ $((i += 1)) -lt 20000 ]; do :; done; done >/dev/null"),
        pool.job("grep SigIgn /proc/self/status", "signals", workdir="new/place"),
    )  # fmt: skip
    workdir, uid = pool.home / "work/hpc/t/plain", plain.key.uid
    assert (workdir / "plain.out").read_text() == f"{odd}|{odd}|{workdir}|2|"
    assert workdir.stat().st_mode & 0o77 == workdir.parent.stat().st_mode & 0o77 == 0
    assert (plain.exit.code, plain.exit.undisturbed, plain.exit.left_file) == (3, True, True)
    assert (await values.read(pool.spool, [(uid, None, 1)])).values == {0: b"5\n"}
    assert two.exit.clean and nine.exit.clean and signals.exit.clean
    assert (pool.home / "array_9.txt").read_text().split() == ["9", "9", "0", "1", "2", "3"]
    assert (pool.home / "new/place/signals.out").read_text().split()[1] == "0" * 16
    assert busy.usage.user_cpu_seconds >= 0.1 and plain.usage.allocated_cpus == 2

    await pool.spool.tidy([], [(uid, None)])
    await packing.pack(pool.spool, [packing.Finished(uid, None, False)])
    assert os.listdir(f"{pool.spool.path}/jobs/{uid}") == ["closed"]
    wanted = job_output.Wanted(uid, None, "stderr", 0, 100)
    assert (await job_output.read(pool.spool, [wanted], 60))[wanted].data == b"oops\n"


@in_each_shell
async def test_each_kind_of_end_is_told_apart_and_harms_no_neighbour(new_pool, shell):
    pool = new_pool(shell)
    pool.start(cpus=2)
    (neighbour,) = await pool.feed(pool.job(WAITS, "neighbour"))
    ends = {
        "exit 137": (137, False, None),
        "exit 97": (97, False, None),
        "kill -KILL $$": (137, True, None),
        "kill 0": (143, True, None),
        "kill -KILL 0": (137, True, None),
        "kill -KILL $PPID; sleep 300": (137, True, None),
        "kill $PPID": (0, False, None),
        "#!/no/such/shell": (97, False, "interpreter"),
        "#!/usr/bin": (97, False, "interpreter"),
    }
    exits = await pool.run(*map(pool.job, ends))
    for (code, killed, words), end in zip(ends.values(), exits, strict=True):
        assert (end.exit.code, end.exit.killed, end.exit.told_to_stop) == (code, killed, False)
        assert words in end.exit.launch_error if words else not end.exit.launch_error
    (unwritable,) = await pool.run(pool.job("true", stdout="/dev/null/out"))
    assert "standard output" in unwritable.exit.launch_error
    # One child stays in the job's process group, and the others leave it.
    await pool.run(
        pool.job("for way in env setsid 'timeout 300'; do $way sleep 300 & echo $!; done >left.pids")
    )
    await gone(await pids(pool, "left"))
    await until(lambda: pool.home.joinpath("neighbour.pids").exists())
    (pool.home / "neighbour.go").touch()
    assert (await pool.wait(Exited, neighbour)).exit.clean
    await gone(await pids(pool, "neighbour"))


@in_each_shell
async def test_jobs_share_cpus_memory_and_gpus_in_order(new_pool, shell):
    pool = new_pool(shell)
    pool.start({"CUDA_VISIBLE_DEVICES": "4,5,GPU-ab"}, cpus=4, memory=100, gpus=3)
    show = 'echo "[$CUDA_VISIBLE_DEVICES]"; '
    keys = await pool.feed(
        pool.job(show + WAITS, "two", gpus=2, memory=60),
        pool.job(show + WAITS, "one", gpus=1),
        pool.job("true", cpus=5),
        pool.job("true", walltime=3601),
        pool.job(show + WAITS, "memory", memory=60),
        pool.job(show + WAITS, "all", cpus=4, gpus=3),
        pool.job("true", "small"),
    )
    two, one, too_large, too_long, memory, whole, small = keys
    assert (await pool.wait(Declined, too_large)).cause == "size"
    assert (await pool.wait(Declined, too_long)).cause == "time"
    for name, key, started in [("two", two, [two, one]), ("one", one, [memory]), ("memory", memory, [])]:
        assert [record.key for record in pool.seen(Started)][
            len(pool.seen(Started)) - len(started) :
        ] == started
        (pool.home / f"{name}.go").touch()
        await pool.wait(Exited, key)
    assert [record.key for record in pool.seen(Started)] == [two, one, memory, whole]
    (pool.home / "all.go").touch()
    await pool.wait(Exited, small)
    seen = [(pool.home / f"{name}.out").read_text() for name in ("two", "one", "memory", "all")]
    assert seen == ["[4,5]\n", "[GPU-ab]\n", "[]\n", "[4,5,GPU-ab]\n"]


@in_each_shell
async def test_a_job_waits_for_room_to_record_its_start_but_not_for_another_start(new_pool, shell):
    pool = new_pool(shell)
    waits, repeats = await pool.feed(pool.job("echo waits >>ran"), pool.job("echo repeats >>ran"))
    obstacle, earlier = (Path(pool.spool.path, "jobs", key.uid, "run") for key in (waits, repeats))
    obstacle.symlink_to("/nowhere/run")  # No file can be made under this name, even by root.
    earlier.touch()
    pool.start()
    await pool.wait(Exited, repeats)
    await pool.wait(Started, waits)
    assert not (pool.home / "ran").exists()
    obstacle.unlink()
    await pool.wait(Exited, waits)
    assert (pool.home / "ran").read_text() == "waits\n"


@in_each_shell
async def test_nothing_runs_twice(new_pool, shell):
    pool = new_pool(shell)
    other = new_pool(shell, pool.home)
    jobs = [pool.job("echo $HPC_JOB_ID >>ran", f"n{number}") for number in range(40)]
    for each in (pool, pool, other):
        keys = await each.feed(*jobs)
    taken = (await pool.order(take_back=keys[:5])).locks
    assert taken == dict.fromkeys(keys[:5], Lock(1, BROKER))
    for each in (pool, other):
        each.start(idle_timeout=0.1)  # A runner reads its whole feed before it first looks at this.
    assert await pool.exit_status() == await other.exit_status() == 0
    assert sorted((pool.home / "ran").read_text().split()) == sorted(f"n{number}" for number in range(5, 40))
    holders = {end.key: Lock(1, each.name) for each in (pool, other) for end in each.seen(Exited)}
    assert (await pool.order(take_back=keys)).locks == holders | dict.fromkeys(keys[:5], Lock(2, BROKER))
    assert {record.cause for record in other.seen(Declined)} == {"locked"}

    await pool.feed(pool.job("echo late >>ran"))
    pool.start()  # This is a requeue.
    assert await pool.exit_status() == 0
    assert (
        len(pool.seen(Began)) == len(pool.seen(Left)) == 1 and "late" not in (pool.home / "ran").read_text()
    )
    await pools.remove(pool.spool, [pool.name, other.name])
    assert not os.listdir(f"{pool.spool.path}/pools")


@in_each_shell
async def test_signals_cancels_and_the_walltime_overtake_waiting_work(new_pool, shell):
    pool = new_pool(shell)
    pool.start(cpus=3)
    signalled, cancelled, slow, large, last = await pool.feed(
        pool.job(f"trap 'echo USR1' USR1; trap 'echo USR2; exit' USR2; {WAITS}", "signalled"),
        pool.job(WAITS, "cancelled"),
        pool.job("sleep 300", walltime=1),
        pool.job("true", cpus=3),
        pool.job("true"),
    )
    await pids(pool, "signalled")
    processes = await pids(pool, "cancelled")
    await pool.order(signals=[(1, cancelled, "STOP"), (2, signalled, "USR1"), (3, last, "USR1")])
    await until(lambda: (pool.home / "signalled.out").read_text())
    await pool.order(signals=[(2, signalled, "USR1")], cancel=[cancelled, large], take_back=[large])
    assert (await pool.wait(Exited, last)).exit.clean
    end = await pool.wait(Exited, cancelled)
    assert (end.cancelled, end.timed_out, end.exit.code, end.exit.killed) == (True, False, 143, True)
    await gone(processes)
    end = await pool.wait(Exited, slow)
    assert end.timed_out and end.usage.elapsed_seconds >= 1
    await pool.order(signals=[(4, signalled, "USR2")], leave=True)
    assert await pool.exit_status() == 0
    assert (pool.home / "signalled.out").read_text().split() == ["USR1", "USR2"]
    assert [(one.request, one.delivered) for one in pool.seen(Signalled)] == [(1, 1), (2, 1), (3, 0), (4, 1)]
    assert not pool.seen(Started, large)


@pytest.mark.parametrize("stop", ["the runner's group", "the jobs first", "KILL"])
@in_each_shell
async def test_a_stop_of_the_allocation_is_no_exit_of_a_job(new_pool, shell, stop):
    pool = new_pool(shell)
    (pool.home / "tmp").mkdir()
    pool.start({"TMPDIR": str(pool.home / "tmp")}, cpus=1)
    running, waiting = await pool.feed(
        pool.job(f"trap 'exit 0' TERM; {WAITS}", "job"), pool.job("true", cpus=1)
    )
    processes = await pids(pool, "job")
    if stop == "the jobs first":
        # The runner is paused so that it sees the job's end and its own signal together.
        os.kill(pool.process.pid, Signals.SIGSTOP)
        os.kill(processes[0], Signals.SIGTERM)
        await gone(processes)
    os.killpg(pool.process.pid, Signals.SIGKILL if stop == "KILL" else Signals.SIGTERM)
    if stop == "the jobs first":
        os.kill(pool.process.pid, Signals.SIGCONT)
    assert await pool.exit_status() != 0
    await gone(processes)
    await until(lambda: not os.listdir(pool.home / "tmp"))
    if stop == "KILL":
        assert not pool.seen(Exited)
    else:
        (end,) = pool.seen(Exited)
        assert (end.exit.code, end.exit.told_to_stop) == (0, True) and pool.seen(Left)[0].stopped
    locks = (await pool.order(take_back=[running, waiting])).locks
    assert locks == {running: Lock(1, pool.name), waiting: Lock(1, BROKER)}


@in_each_shell
async def test_the_feed_may_arrive_in_pieces_with_holes_or_cut_short(new_pool, shell):
    pool = new_pool(shell)
    pool.start()
    jobs = [pool.job("true") for _ in range(3)]
    await pool.order(files=[files for files, _ in jobs])
    keys = [entries[0].key for _, entries in jobs]
    lines = [f"job {runner_log.key_text(key)} 1 1 0 0 200" for key in keys]
    split, holed, cut = (f"\n{len(line)} {line}\n".encode() for line in lines)
    feed = Path(pool.spool.path, "pools", pool.name, "feed")
    with feed.open("r+b", buffering=0) as file:
        file.write(split[:20])
        await pool.wait(Began)
        file.write(split[20:] + holed[:9] + b"\0" * 9 + holed[18:] + cut[:-2])
        await pool.wait(Started, keys[0])
        file.seek(len(split))
        file.write(holed)
    await pool.run(pool.job("true"))
    assert not pool.seen(Started, keys[2])
    # A test that stalls may fill the hole too late, and then the work is simply still there to take back.
    lock = (await pool.order(take_back=[keys[1]])).locks[keys[1]]
    assert (lock.holder == pool.name) == bool(pool.seen(Started, keys[1]))


def test_the_log_is_read_only_as_far_as_it_is_whole():
    first, second = b"\nstarted ab__1 100 .\n", b"\nstarted ab_7_2 250 .\n"
    records = [Started(Key("ab", None, 1), 1), Started(Key("ab", 7, 2), 2.5)]
    assert runner_log.read(first + second[:-1]) == (records[:1], len(first) + 1)
    assert runner_log.read(first + second[:-4] + second) == (records, len(first + second[:-4] + second))
    assert runner_log.read(first + b"\0\0" + second) == (records[:1], len(first))
    assert runner_log.read(first + b"\0\0" + second, ended=True)[0] == records
