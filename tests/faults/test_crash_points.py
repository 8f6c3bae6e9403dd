"""A worker is killed at each step between a request's delivery and its final event. The next one finishes.

A wire holds the worker at a step by the bytes that it sends, or a shim holds it in a remote command.
"""

import secrets

import pytest

from tests.faults.bench import READS_ITS_SCRIPT, Bench, script
from tests.support import until

pytestmark = pytest.mark.slow

# Only a worker that must give up on a submission gets this timeout, because on a busy machine a submission
# that works can take as long.
SHORT_SUBMIT_TIMEOUT = 4
# A message to PostgreSQL counts only once its last byte has come.
BEFORE_COMMIT, COMMIT = b"COMMIT", b"COMMIT;\0"
# AMQP: the class and method of basic.ack, and the end of a JSON body's frame.
ACK, PUBLISHED = b"\x00\x3c\x00\x50", b"}\xce"

HELD = 'touch "$HOME/{id}.held"; until [ -e "$HOME/{id}.go" ]; do sleep 0.1; done'
LOGIN_NODE_DIES = "kill -s KILL 0"
# The inventory is read with `scontrol show` at any time, and that call must not be the one that is held.
HELD_AFTER_A_CHANGE = f'"$REAL" "$@"; case "$*" in *show*) exit;; esac; {HELD}'


@pytest.fixture(scope="module")
async def bench(servers):
    async with Bench(servers) as bench:
        yield bench


@pytest.fixture
def job_id():
    return f"j{secrets.token_hex(5)}"


async def publish(bench, job_id, **job):
    """Once, so that no repeat by the client can make up for a lost request."""
    job = {"cluster": bench.cluster, "script": script(), **job}
    await bench.publish("default.submit", {"type": "submit", "job_id": job_id, "job": job})


async def replace_worker(bench, **table):
    await bench.worker.kill()
    for wire in bench.wires.values():
        wire.cut()
    await bench.sql("DELETE FROM workers")  # spares each test the wait for the leases to run out
    await bench.start_worker(clusters=bench.sites_with(**table))


async def settled(bench):
    """Nothing is left for the broker to do, so the next test's wire trips on its own job."""

    async def done():
        return not await bench.sql(
            "SELECT 1 FROM jobs WHERE phase NOT IN ('closing', 'done') "
            "UNION SELECT 1 FROM events WHERE sent IS NULL"
        )

    async def empty():
        return not await bench.in_scheduler()

    await until(done, "the store to settle")
    await until(empty, "the scheduler to be empty", interval=0.2)
    bench.events.check()


async def finishes(bench, job_id, submits=1):
    await bench.ran_once(job_id)
    await settled(bench)
    assert bench.events.states(job_id) == ["accepted", "queued", "running", "completed"]
    assert len((bench.account.home / f"{job_id}.submits").read_text()) == submits


def counting(job_id, first='real "$@"'):
    """A shim for `sbatch` that counts the calls that get as far as Slurm, and does `first` the first time."""
    return f"""
real() {{ printf x >>"$HOME/{job_id}.submits"; "$sbatch" "$@"; }}
sbatch=$REAL
mkdir "$HOME/{job_id}.first" 2>/dev/null || {{ real "$@"; exit; }}
{first}
""".replace("{id}", job_id)


STEPS = {
    "the request is delivered but not stored": ("postgres", "accepted", BEFORE_COMMIT),
    "the request is stored but not acknowledged": ("postgres", "accepted", COMMIT),
    "the acknowledgement is on its way": ("rabbitmq", ACK),
    "the try is opened but not stored": ("postgres", b"sending", BEFORE_COMMIT),
    "the try is stored but not sent": ("postgres", b"sending", COMMIT),
    "the receipt is read but not stored": ("postgres", "queued", BEFORE_COMMIT),
    "the id is stored but not announced": ("postgres", "queued", COMMIT),
    "the start is read but not stored": ("postgres", "running", BEFORE_COMMIT),
    "the start is stored but its record is not discarded": ("postgres", "running", COMMIT),
    "the verdict is reached but not stored": ("postgres", "completed", BEFORE_COMMIT),
    "the verdict is stored but not announced": ("postgres", "completed", COMMIT),
    "the final event is half sent": ("rabbitmq", "completed"),
    "the final event is published but not marked as sent": ("rabbitmq", "completed", PUBLISHED),
}


@pytest.mark.parametrize("step", STEPS)
async def test_a_job_runs_once_if_the_worker_is_killed_when(bench, job_id, step):
    name, *patterns = STEPS[step]
    wire = bench.wires[name]
    # A state stands for the routing key of the job's event, which travels to both servers.
    wire.strand_after(*(p if isinstance(p, bytes) else f".{p}.alpha.{job_id}".encode() for p in patterns))
    with bench.account.shim("sbatch", counting(job_id)):
        await publish(bench, job_id)
        await until(lambda: wire.tripped, "the worker to reach the step", interval=0.005)
        await replace_worker(bench)
        await finishes(bench, job_id)


async def held_in(bench, job_id):
    await until((bench.account.home / f"{job_id}.held").exists, "the worker to reach the step")


async def test_a_job_runs_once_after_a_kill_between_the_batchs_arrival_and_the_claim(bench, job_id):
    """The next worker sends the submission again, under the same number."""
    hold = f'case $* in *{job_id}) [ -e "$HOME/{job_id}.held" ] || {{ {HELD}; }} ;; esac; exec "$REAL" "$@"'
    with (
        bench.account.shim("sbatch", counting(job_id)),
        bench.account.shim("mkdir", hold.replace("{id}", job_id)),
    ):
        await publish(bench, job_id)
        await held_in(bench, job_id)
        await replace_worker(bench)
        await bench.events.reaches(job_id, "queued")
        bench.release(job_id)
        await finishes(bench, job_id)


async def test_a_job_runs_once_after_a_kill_between_the_claim_and_sbatch(bench, job_id):
    with bench.account.shim("sbatch", counting(job_id, f"{HELD}; {LOGIN_NODE_DIES}")):
        await publish(bench, job_id)
        await held_in(bench, job_id)
        await replace_worker(bench, submit_timeout=SHORT_SUBMIT_TIMEOUT)
        bench.release(job_id)
        await finishes(bench, job_id)
    await replace_worker(bench)


async def test_a_job_runs_once_after_a_kill_between_sbatch_and_its_receipt(bench, job_id):
    """The job is held, so it leaves no record, and only its tag shows that it exists."""
    first = f'real "$@" >/dev/null; {HELD}; {LOGIN_NODE_DIES}'
    with bench.account.shim("sbatch", counting(job_id, first)):
        await publish(bench, job_id, hold=True)
        await held_in(bench, job_id)
        await replace_worker(bench)
        bench.release(job_id)
        await bench.events.reaches(job_id, "held")
        await bench.client.release(job_id)
        await bench.ran_once(job_id)
    assert (bench.account.home / f"{job_id}.submits").read_text() == "x"
    await settled(bench)


async def test_a_job_runs_once_if_a_killed_workers_sbatch_lands_after_the_next_submission(bench, job_id):
    """Both jobs are in the scheduler at once, and the later one must not run the script."""
    late = f"""{READS_ITS_SCRIPT}
export submits="$HOME/{job_id}.submits"
setsid sh -c 'touch "$HOME/{{id}}.held"; until [ -s "$HOME/{{id}}.runs" ]; do sleep 0.1; done
    "$@" >"$HOME/{{id}}.late"; printf x >>"$submits"' sh "$REAL" "$@" \\
    </dev/null >/dev/null 2>&1 &
sleep 60"""
    with bench.account.shim("sbatch", counting(job_id, late)):
        await publish(bench, job_id, script=script(gated=True))
        await held_in(bench, job_id)
        await replace_worker(bench, submit_timeout=SHORT_SUBMIT_TIMEOUT)
        await until(lambda: bench.runs(job_id), "the second try to run")
        bench.worker.pause()  # or it would remove the duplicate before it starts
        try:
            landed = bench.account.home / f"{job_id}.late"
            duplicate = await until(lambda: landed.exists() and landed.read_text().strip())
            assert duplicate.isdigit()

            async def over():
                left = [line.split()[0] for line in await bench.in_scheduler()]
                return duplicate not in left or bench.runs(job_id) > 1

            await until(over, "the duplicate to start and leave", interval=0.2)
        finally:
            bench.worker.resume()
            bench.release(job_id)
        await finishes(bench, job_id, submits=2)
    await replace_worker(bench)


async def test_a_sites_sbatch_that_tries_again_after_the_start_runs_nothing_twice(servers, job_id):
    """The file that it submits again must still be the wrapper, which checks the run lock."""
    again = f"""{HELD}; real "$@" >/dev/null; until [ -s "$HOME/{job_id}.runs" ]; do sleep 0.1; done
second=$(real "$@"); while squeue -h -j "$second" | grep -q .; do sleep 0.2; done
echo "$second"; touch "$HOME/{job_id}.over\""""
    async with Bench(servers) as bench:
        with bench.account.shim("sbatch", counting(job_id, again)):
            await publish(bench, job_id, script=f'#!/bin/sh\necho run >>"$HOME/{job_id}.runs"\n')
            await held_in(bench, job_id)
            bench.worker.pause()  # or it might remove the duplicate before it starts
            bench.release(job_id)
            await until((bench.account.home / f"{job_id}.over").exists, "the second job to end")
            assert bench.runs(job_id) == 1
            bench.worker.resume()
            await finishes(bench, job_id, submits=2)


async def test_a_job_completes_after_a_kill_between_its_exit_and_the_schedulers_confirmation(bench, job_id):
    after_exit = f"""[ -e "$HOME/{job_id}.runs" ] && [ -z "$("$REAL" -h -o %Z | grep {job_id})" ] &&
    {{ {HELD}; }}
exec "$REAL" "$@\""""
    with (
        bench.account.shim("sbatch", counting(job_id)),
        bench.account.shim("squeue", after_exit.replace("{id}", job_id)),
    ):
        await publish(bench, job_id)
        await held_in(bench, job_id)
        await replace_worker(bench)
        bench.release(job_id)
        await finishes(bench, job_id)


async def test_a_cancel_holds_after_a_kill_between_taking_the_run_lock_and_scancel(bench, job_id):
    await publish(bench, job_id, hold=True)
    await bench.events.reaches(job_id, "held")
    with bench.account.shim("scancel", f"{HELD}; exit 1".replace("{id}", job_id)):
        await bench.publish("default.cancel", {"type": "cancel", "job_id": job_id})
        await held_in(bench, job_id)
        await bench.worker.kill()
    bench.release(job_id)
    await replace_worker(bench)
    await bench.events.reaches(job_id, "cancelled")
    await settled(bench)
    assert bench.runs(job_id) == 0


async def test_a_release_is_not_refused_after_a_kill_between_its_effect_and_its_record(bench, job_id):
    await publish(bench, job_id, hold=True)
    await bench.events.reaches(job_id, "held")
    with bench.account.shim("scontrol", HELD_AFTER_A_CHANGE.replace("{id}", job_id)):
        await bench.publish("default.release", {"type": "release", "job_id": job_id})
        await held_in(bench, job_id)
        await bench.worker.kill()
    bench.release(job_id)
    await until(lambda: bench.runs(job_id), "the job to run")
    await replace_worker(bench)
    await bench.ran_once(job_id)

    async def dealt_with():
        return not await bench.sql("SELECT 1 FROM controls")

    await until(dealt_with, "the release")
    await settled(bench)
    assert not bench.events.matching(type="refused", job_id=job_id)


@pytest.mark.parametrize("fault", ["the worker is killed", "the command is cut off"])
@pytest.mark.parametrize("kind", ["signal", "update", "hold"])
async def test_a_request_whose_answer_was_lost_is_not_said_to_have_failed(bench, job_id, kind, fault):
    if kind == "signal":
        await publish(bench, job_id, script=script(gated=True))
        await until(lambda: bench.runs(job_id), "the job to run")
        await bench.events.reaches(job_id, "running")
        command, fields = "scancel", {"signal": "TERM"}
    else:
        await publish(bench, job_id, script="#!/bin/sh\n#SBATCH --begin=now+1hour --time=10\n")
        seq = (await bench.events.reaches(job_id, "queued"))["seq"]
        changes = {"changes": {"resources": {"walltime": "5m"}}}
        command, fields = "scontrol", changes if kind == "update" else {"if_seq": seq}

    shim = f"{HELD_AFTER_A_CHANGE}; {LOGIN_NODE_DIES}"
    with bench.account.shim(command, shim.replace("{id}", job_id)):
        await bench.publish(f"default.{kind}", {"type": kind, "job_id": job_id, **fields})
        await held_in(bench, job_id)
    if kind == "update":
        await bench.sh(f"scancel {(await bench.client.get(job_id)).native_id}")
    # Now that the job has moved on, the request cannot simply be made again.
    await bench.events.reaches(job_id, {"signal": "failed", "update": "cancelled", "hold": "held"}[kind])
    if fault == "the worker is killed":
        await replace_worker(bench)
    bench.release(job_id)

    try:
        assert (await bench.events.first(type="refused", job_id=job_id))["code"] == "uncertain"
    finally:
        await bench.client.cancel(job_id)
        await settled(bench)
