"""How a script is run, and how its end is told."""

import asyncio
import json
import secrets

import pytest

from broker import Refusal
from broker.executors import registry
from tests.support import GATE, until

pytestmark = [pytest.mark.slow, pytest.mark.side_by_side("site")]

AWKWARD = [
    "a,b",
    'it\'s "quoted"',
    "two\nlines\n",
    "$(touch pwned) `touch pwned` $HOME",
    "世界 é",
    "-x",
    "\\n%j",
    "",
]


async def test_a_plain_amqp_client_runs_a_script_once_and_hears_each_change(site):
    request = {
        "type": "submit",
        "job_id": "plain",
        "job": {"cluster": site.cluster, "labels": {"study": "x"}},
    }
    request["job"] |= {"pool": site.pool} if site.pool else {}
    request["job"]["script"] = '#!/bin/sh\necho "$HPC_JOB_ID" >>runs; echo out; echo err >&2\n'
    first = json.loads((await site.ask("default.submit", request)).body)
    await site.publish("default.submit", request)
    status = await site.end("plain")
    again = json.loads((await site.ask("default.submit", request)).body)

    assert (first["type"], first["state"], first["seq"]) == ("job", "accepted", 1)
    assert (again["state"], again["native_id"]) == ("completed", status.native_id)
    assert site.events.states("plain") == ["accepted", "queued", "running", "completed"]
    last = site.events.changes("plain")[-1]
    assert (last["exit_code"], last["attempt"], last["labels"]) == (0, 1, {"study": "x"})
    assert status.workdir.endswith(f"/hpc-jobs/{site.names.namespace}/default/plain")
    assert await site.read(status, "runs") == "plain\n"
    assert (await site.read(status), await site.read(status, status.stderr)) == ("out\n", "err\n")


async def test_exit_codes_come_back_exactly(site):
    codes = [1, 3, 97, 99, 100, 127, 137, 143, 255]
    ends = await asyncio.gather(*(site.run(f"echo ran >>runs; echo why >&2; exit {code}") for code in codes))

    assert [(end.state, end.reason, end.exit_code, end.signal, end.attempt) for end in ends] == [
        ("failed", "exit_code", code, None, 1) for code in codes
    ]
    assert [await site.read(end, "runs") for end in ends] == ["ran\n"] * len(codes)
    assert {end.stderr_tail for end in ends} == {"why\n"}


async def test_death_by_a_signal_is_told_from_an_exit_code(site):
    signals = {"KILL": 9, "SEGV": 11, "TERM": 15}
    ends = await asyncio.gather(*(site.run(f"ulimit -c 0; kill -{name} $$; sleep 30") for name in signals))

    assert [(end.state, end.reason, end.signal, end.exit_code) for end in ends] == [
        ("failed", "signal", number, 128 + number) for number in signals.values()
    ]


async def test_the_shebang_decides_the_interpreter(site):
    scripts = {
        '#!/usr/bin/awk -f\nBEGIN { print "awk" }\n': "awk\n",
        '#!/usr/bin/env bash\necho "${BASH_VERSION:+bash}"\n': "bash\n",
        'echo "${BASH_VERSION:+default}"': "default\n",
        "\ufeff#!/bin/sh\r\necho windows\r\n": "windows\n",
    }
    ends = await asyncio.gather(*map(site.run, scripts))

    assert [(end.state, await site.read(end)) for end in ends] == [
        ("completed", out) for out in scripts.values()
    ]


async def test_a_missing_interpreter_is_a_launch_failure(site):
    end = await site.run("#!/no/such/python\nprint(1)\n")

    assert (end.state, end.reason) == ("failed", "launch_failure")
    assert "interpreter" in end.message


async def test_names_variables_and_arguments_arrive_unchanged(site):
    secret, name = secrets.token_hex(12), "it's $(touch pwned), 世界\n#SBATCH --hold"
    env = {f"V{n}": value for n, value in enumerate(AWKWARD)} | {"SECRET": secret}
    variables = " ".join(f'"${key}"' for key in env)
    script = f'printf \'%s\\0\' "$HPC_JOB_NAME" {variables} "$@"; ps -eww -o args >processes'
    end = await site.run(script, name=name, env=env, args=AWKWARD)

    assert end.state == "completed"
    assert (await site.read(end)).split("\0")[:-1] == [name, *env.values(), *AWKWARD]
    assert await site.sh(f"find . {end.workdir} -maxdepth 1 -name pwned") == ""
    processes = await site.read(end, "processes")
    assert "/script.1 " in processes
    assert secret not in processes + site.worker.log + json.dumps(site.events.all)


async def test_the_working_directory_is_made_and_paths_are_plain_text(site):
    workdir = f"hpc-jobs/{site.names.namespace}/a b/%j $HOME"
    await site.sh(f"mkdir -p hpc-jobs/{site.names.namespace} && echo fed >hpc-jobs/{site.names.namespace}/in")
    paths = {"workdir": workdir, "stdin": "../../in", "stdout": "logs/%j:o $x", "stderr": "e{1}"}
    end = await site.run("pwd; cat; echo e >&2", **paths)

    assert end.workdir.endswith(workdir)
    assert (await site.read(end, "logs/%j:o $x")).endswith(f"{workdir}\nfed\n")
    assert await site.read(end, "e{1}") == "e\n"


async def test_a_working_directory_that_cannot_be_made_is_reported(site):
    end = await site.run(workdir="/dev/null/nowhere")

    # A pooled job makes it on the compute node, where a file system that hangs holds up no other job.
    assert (end.state, end.reason) == (("failed", "launch_failure") if site.pool else ("rejected", None))
    assert "working directory" in end.message


async def test_leading_directives_count_and_the_request_wins(site):
    if not (mark := registry.scheduler(site.scheduler).directive_prefix):
        pytest.skip("this scheduler reads no directives")
    script = f"#!/bin/sh\n{mark} -o directed.txt\ncat <<'END'\n{mark} -q nowhere\nEND\n"
    directed, overruled = await asyncio.gather(site.run(script), site.run(script, stdout="asked.txt"))

    assert await site.read(directed, "directed.txt") == f"{mark} -q nowhere\n"
    assert await site.read(overruled, "asked.txt") == f"{mark} -q nowhere\n"
    assert await site.read(overruled, "directed.txt") == ""


async def test_a_lasting_refusal_is_rejected_in_the_schedulers_words(site):
    if site.pool:
        with pytest.raises(Refusal, match="queue"):
            await site.submit(queue="nowhere")
        return
    end = await site.run(queue="nowhere")

    assert site.events.states(end.job_id) == ["accepted", "rejected"]
    assert "queue" in end.message.lower() or "partition" in end.message.lower()


async def test_what_a_scheduler_cannot_do_is_refused_by_name(site):
    if site.pool:
        job, field = {"resources": {"nodes": 2}}, "nodes"
    elif site.scheduler == "slurm":
        job, field = {"script": "#!/bin/sh\n#SBATCH --test-only\ntrue"}, "--test-only"
    else:
        job, field = {"resources": {"tasks_per_socket": 2}}, "tasks_per_socket"
    with pytest.raises(Refusal, match=field) as refusal:
        await site.submit(job_id="impossible", **job)

    assert refusal.value.code == "unsupported"
    assert field in (await site.events.first(type="refused", job_id="impossible"))["message"]


async def test_a_section_for_another_scheduler_is_ignored(site):
    sections = {"slurm": {"constraint": "nowhere"}, "sge": {"project": "nowhere"}}
    sections.pop(site.scheduler, None)

    assert (await site.run(**sections)).state == "completed"


async def test_the_record_tells_what_the_scheduler_gave(site):
    resources = {"cpus_per_task": 2, "memory": "1G", "walltime": "10m"}
    job_id = await site.submit(GATE, resources=resources)
    running = await site.status_when(
        job_id, lambda job: job.state == "running" and job.record.nodes and job.record.queue
    )
    await site.open_gate(job_id)
    end = await site.end(job_id)

    record = running.record
    assert (record.cpus, record.memory_bytes, record.walltime_seconds) == (2, 1024**3, 600)
    assert end.record.started_at <= end.record.ended_at
    assert abs((end.record.ended_at - end.time).total_seconds()) < 600  # no time zone has crept in


async def test_usage_matches_what_the_job_burnt(site):
    # The job uses 2 s of CPU, and holds 128 MiB until the scheduler has sampled it. By default Torque
    # samples every 45 s, and PBS at intervals of 10 s or more.
    # A host takes samples often only at first, so the memory is taken before the CPU is burnt.
    seconds = {"pbs": 50, "torque": 50, "host": 6}.get(site.scheduler, 3)
    burn = f"(ulimit -t 2; while :; do :; done); sleep {seconds}"
    script = f"""awk 'BEGIN {{ s = "x"; for (i = 0; i < 27; i++) s = s s; system("{burn}") }}'; sleep 1"""
    end = await site.run(script, 180, resources={"memory": "1G"}, labels={"burn": "yes"})
    usage = (await site.events.first(type="job.usage", job_id=end.job_id, timeout=120))["usage"]
    (row,) = await until(lambda: site.client.usage(["label:burn"], labels={"burn": "yes"}))

    assert 1 <= usage["cpu_seconds"] <= 4.5
    assert usage["elapsed_seconds"] >= 5
    assert 128 * 1024**2 <= usage["rss_bytes"]["peak"] <= 450 * 1024**2
    assert (await site.client.get(end.job_id)).usage.cpu_seconds == usage["cpu_seconds"]
    assert row.core_hours == pytest.approx(usage["allocated_cpus"] * usage["elapsed_seconds"] / 3600)
    assert row.cpu_efficiency == pytest.approx(usage["cpu_seconds"] / (row.core_hours * 3600))


async def test_a_time_limit_is_a_failure_even_if_the_script_then_exits_with_zero(site):
    """This takes over a minute on Slurm, which counts limits in minutes and checks them twice a minute."""
    scripts = ["sleep 600", "trap 'exit 0' TERM USR1 USR2 XCPU; sleep 600 & wait"]
    # A scheduler's clock is running before the wrapper begins, which on a busy machine takes seconds.
    limit = {"walltime": "3s" if site.pool else "10s"}
    ends = await asyncio.gather(*(site.run(s, resources=limit, timeout=200) for s in scripts))

    assert [(end.state, end.reason) for end in ends] == [("failed", "time_limit")] * 2
    assert all(end.exit_code != 0 and "running" in site.events.states(end.job_id) for end in ends)
