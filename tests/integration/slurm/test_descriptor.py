"""Every field of Slurm's job descriptor that a flag still carries, submitted and read back."""

import asyncio
import re
from pathlib import Path

import msgspec

from broker.messages.job import Job, Resources
from broker.messages.slurm import SlurmOptions
from sandbox import Sandbox
from tests.integration.slurm.shown import shown
from tests.support import until

LATER, LATER_EPOCH = "2036-07-01T07:00:00-05:00", "2098526400"


def slurm(**options):
    return {"slurm": options}


def needs(**resources):
    return {"resources": resources}


# A request, and what `scontrol show job` then says of the held job.
SHOWN = [
    ({"name": "it's $(a), b"}, {"JobName": "it's $(a), b"}),
    ({"queue": "short"}, {"Partition": "short"}),
    ({"account": "chem"}, {"Account": "chem"}),
    ({"qos": "high"}, {"QOS": "high"}),
    ({"workdir": "/tmp"}, {"WorkDir": "/tmp"}),
    ({"start_at": LATER}, {"EligibleTime": LATER_EPOCH}),
    ({"exclusive": True}, {"OverSubscribe": "NO"}),
    ({"requeue": False}, {"Requeue": "0"}),
    ({"requeue": True}, {"Requeue": "1"}),
    ({"priority": -7}, {"Nice": "7"}),
    ({"array": {"start": 2, "end": 8, "step": 2, "max_running": 3}}, {"ArrayTaskId": "2,4,6,8%3"}),
    (
        {"mail": {"to": "me@example.org", "on": ["end", "fail"]}} | slurm(mail_on=["requeue"]),
        {"MailUser": "me@example.org", "MailType": "END,FAIL,REQUEUE"},
    ),
    (needs(nodes=2, max_nodes=3), {"NumNodes": "2-3"}),
    (needs(tasks=5), {"NumTasks": "5"}),
    (needs(cpus_per_task=3), {"CPUs/Task": "3"}),
    (needs(tasks_per_node=4, tasks_per_socket=2, tasks_per_core=1), {"NtasksPerN:B:S:C": "4:0:2:1"}),
    (needs(memory="1.5GiB"), {"MinMemoryNode": "1.50G"}),
    (needs(gpus=2), {"TresPerNode": re.compile("gres[:/]gpu:2")}),
    (needs(walltime="26h"), {"TimeLimit": "1-02:00:00"}),
    (slurm(comment="a note"), {"Comment": "a note"}),
    (slurm(licenses={"matlab": 2}), {"Licenses": "matlab:2"}),
    (needs(walltime="1h") | slurm(deadline=LATER), {"Deadline": LATER_EPOCH}),
    (needs(walltime="1h") | slurm(min_walltime="10m"), {"TimeMin": "00:10:00"}),
    (slurm(nice=5000), {"Nice": "5000"}),
    (slurm(constraint="fast"), {"Features": "fast"}),
    (slurm(nodelist="n[1-2]", exclude="n3"), {"ReqNodeList": "n[1-2]", "ExcNodeList": "n3"}),
    (slurm(contiguous=True), {"Contiguous": "1"}),
    (
        slurm(sockets_per_node=2, cores_per_socket=4, threads_per_core=1),
        {"Socks/Node": "2", "ReqB:S:C:T": "0:0:4:1"},
    ),
    (slurm(min_cpus_per_node=6), {"MinCPUsNode": "6"}),
    (slurm(memory_per_cpu="300M"), {"MinMemoryCPU": "300M"}),
    (needs(gpus=1) | slurm(memory_per_gpu="1G"), {"MemPerTres": re.compile("gres[:/]gpu:1024")}),
    (needs(gpus=1) | slurm(gpu_bind="closest"), {"TresBind": re.compile("(gres/)?gpu:closest")}),
    (slurm(tmp_disk="2G"), {"MinTmpDiskNode": "2G"}),
    (slurm(sharing="oversubscribe"), {"OverSubscribe": "YES"}),
    (slurm(sharing="user"), {"OverSubscribe": "USER"}),
    # Cray and HPE.
    (slurm(network=["system"]), {"Network": "system"}),
    (slurm(network=["blade"]), {"Network": "blade"}),
    (slurm(network=["job_vni", "depth=64"]), {"Network": "job_vni,depth=64"}),
    (slurm(gres={"craynetwork": 2}), {"TresPerNode": re.compile("gres[:/]craynetwork:2")}),
    (slurm(gres={"mps": 50}), {"TresPerNode": re.compile("gres[:/]mps:50")}),
    (slurm(switches={"count": 2, "wait": "4m"}), {"Switches": "2@00:04:00"}),
]
# A request, and the variables that Slurm then gives the running job.
IN_THE_JOB = [
    (needs(tasks=2) | slurm(distribution="cyclic:block"), {"SLURM_DISTRIBUTION": "cyclic:block"}),
    (needs(tasks=2) | slurm(plane_size=2), {"SLURM_DIST_PLANESIZE": "2"}),
    (slurm(memory_bind="local"), {"SLURM_MEM_BIND": "local"}),
    (slurm(overcommit=True), {"SLURM_OVERCOMMIT": "1"}),
    (slurm(open_mode="append"), {"SLURM_OPEN_MODE": "a"}),
    (slurm(profile=["task"]), {"SLURM_PROFILE": "Task"}),
    (slurm(sample_seconds={"task": 1}), {"SLURM_ACCTG_FREQ": "task=1"}),
]
# Slurm shows only that it was given these: the flag in accounting's `SubmitLine`.
ON_THE_COMMAND_LINE = [
    (slurm(wckey="study"), "--wckey=study"),
    (slurm(warning={"signal": "USR1", "before": "2m"}), "--signal=B:USR1@120"),
    (slurm(kill_on_node_failure=False), "--no-kill"),
    (slurm(wait_all_nodes=True), "--wait-all-nodes=1"),
    (slurm(absolute_priority=5), "--priority=5"),
    (slurm(dependency="singleton"), "--dependency=singleton"),  # met at once, so scontrol forgets it
]
# Slurm's refusal shows that these arrived.
REFUSED = [
    (slurm(reboot=True), "Access/permission denied"),
    (needs(gpus=1) | slurm(gpu_type="none_such"), "Requested node configuration is not available"),
    ({"reservation": "none_such"}, "Requested reservation is invalid"),
]


def test_the_tables_and_the_reference_leave_no_field_out():
    requests = [
        request for table in (SHOWN, IN_THE_JOB, ON_THE_COMMAND_LINE, REFUSED) for request, _ in table
    ]
    reference = (Path(__file__).parents[3] / "docs/reference/schedulers/slurm.md").read_text()
    for section, struct in (("slurm", SlurmOptions), ("resources", Resources)):
        fields = set(struct.__struct_fields__)
        assert {field for request in requests for field in request.get(section, ())} == fields
        assert {field for field in fields if f"`{section}.{field}`" not in reference} == set()
    for request in requests:
        msgspec.convert({"script": "true", **request}, Job)


def differences(expected, found):
    return {
        key: found.get(key)
        for key, value in expected.items()
        if not (
            value.fullmatch(found.get(key, "")) if isinstance(value, re.Pattern) else found.get(key) == value
        )
    }


async def test_fields_reach_slurm_as_scontrol_shows(site):
    jobs = await asyncio.gather(*(site.submit(hold=True, **request) for request, _ in SHOWN))
    found = [await shown(site, job_id) for job_id in jobs]

    wrong = [
        (request, differences(expected, job)) for (request, expected), job in zip(SHOWN, found, strict=True)
    ]
    assert [pair for pair in wrong if pair[1]] == []


async def test_fields_reach_the_jobs_environment(site):
    ends = await asyncio.gather(*(site.run("env | grep ^SLURM_", **request) for request, _ in IN_THE_JOB))

    for (request, expected), end in zip(IN_THE_JOB, ends, strict=True):
        variables = dict(line.split("=", 1) for line in (await site.read(end)).splitlines())
        assert differences(expected, variables) == {}, request


async def test_fields_reach_accounting(site):
    ends = await asyncio.gather(*(site.run(**request) for request, _ in ON_THE_COMMAND_LINE))

    for (_, flag), end in zip(ON_THE_COMMAND_LINE, ends, strict=True):

        async def words(native_id=end.native_id):
            return (await site.sh(f"sacct -nXP -o SubmitLine -j {native_id}")).split()

        assert end.state == "completed"
        assert flag in await until(words, "accounting", interval=0.5)


async def test_fields_that_this_cluster_lacks_are_rejected_in_slurms_words(site):
    ends = await asyncio.gather(*(site.run(**request) for request, _ in REFUSED))

    assert [(end.state, end.message.rpartition(": ")[2]) for end in ends] == [
        ("rejected", words) for _, words in REFUSED
    ]


async def test_a_job_runs_in_a_reservation(servers, rig):
    with Sandbox.temporary({"slurm": {"accounting": False, "nodes": 1}}) as box:
        cluster = await asyncio.to_thread(lambda: box.slurm)
        users = f"Users={cluster.account.user}"
        cluster.admin("scontrol", "create", "Reservation=ours", "Start=now", "Duration=60", "Nodes=n1", users)
        site = await rig({"slurm": servers.table("slurm") | cluster.cluster_config()})
        end = await site.run('echo "$SLURM_JOB_RESERVATION"', reservation="ours")

        assert await site.read(end) == "ours\n"
        await site.worker.stop()
