"""The parsers. The recordings are of OpenPBS 23.06.06 and Torque 6.1.3."""

import gc
import time
from collections import Counter

import pytest

from broker.executors.interface import CommandResult, SchedulerError
from broker.executors.slurm.inventory.notation import MAX_HOSTS, generic_resources, hosts
from broker.placement.inventory import totals
from broker.placement.ranking import Chosen
from tests.unit.placement import large, listings
from tests.unit.placement.listings import answering, fit, job, recorded, slurm_node, survey

SCHEDULERS = {"openpbs": "pbs", "torque": "torque"}
GIB = 1024**3


async def replay(name, damage=lambda output: output):
    tape = recorded(f"{name}-busy")

    async def run(line):
        step = tape.pop(0)
        assert line == step.pop("command")
        return damage(CommandResult(**step))

    return await survey(SCHEDULERS[name]).listing(run)


@pytest.mark.parametrize("name", SCHEDULERS)
async def test_a_busy_cluster_has_one_shape(name):
    inventory = await replay(name)
    cn01, cn02, cn03, gpu01 = inventory.nodes
    assert [node.state for node in inventory.nodes] == ["full", "offline", "down", "partly_used"]
    assert (cn01.cpus, cn01.free_cpus, cn01.jobs) == (32, 0, 1)
    assert cn01.native_state == {"openpbs": "job-busy", "torque": "job-exclusive"}[name]
    assert cn02.note == "DIMM 3 bad <hw>"
    assert (gpu01.gpus, gpu01.free_gpus, cn03.gpus) == (4, 1, 0)
    assert totals(inventory.nodes).free_cpus == gpu01.free_cpus
    default, short, closed, stopped, route = inventory.queues
    assert (default.default, default.max_walltime_seconds, default.nodes) == (True, 48 * 3600, 4)
    assert (short.state, closed.state, stopped.state, stopped.pending) == ("open", "disabled", "stopped", 1)
    assert route.routes_to == ["short", default.name]


# Each of these was also submitted to the recorded cluster.
@pytest.mark.parametrize("name", SCHEDULERS)
async def test_each_request_gets_its_verdict_on_the_busy_cluster(name):
    inventory = await replay(name)
    table = [
        (job(resources={"gpus": 1}), "now", "has room now"),
        (job(resources={"gpus": 2}), "later", "no room at present for 1 CPU and 2 GPUs"),
        (job(resources={"gpus": 5}), "never", "needs 5 GPUs per node; the largest node has 4"),
        (job(resources={"nodes": 4, "tasks_per_node": 32}), "later", "out of service (1 offline, 1 down)"),
        (job(resources={"nodes": 5}), "never", "needs 5 nodes with 1 CPU each; there are 4"),
        (job(resources={"walltime": "3d"}), "never", "needs 72:00:00; the time limit is 48:00:00"),
        (job(queue="closed"), "later", "the queue is disabled"),
        (job(queue="stopped"), "later", "the queue is stopped"),
        (job(queue="no"), "never", "there is no such queue"),
        (job(queue="route", resources={"walltime": "10m"}), "now", "short: has room now"),
        (job(queue="route", resources={"walltime": "2h"}), "now", "short: needs 02:00:00"),
        (job(queue="route", resources={"walltime": "3d"}), "never", "the time limit is 48:00:00"),
    ]
    if name == "openpbs":
        table += [
            (job("#PBS -l select=1:host=cn03"), "later", "1 down"),
            (job("#PBS -l select=1:host=zz"), "never", "has no node zz"),
            (job("#PBS -l select=2:ncpus=20,place=pack"), "never", "needs 40 CPUs per node"),
            (job("#PBS -l lic=1"), "now", "has room"),
            (job("#PBS -l lic=3"), "never", "needs 3 of lic on the server; there are 2"),
            (job("#PBS -l select=1:arch=sparc"), "never", "no node has arch=sparc"),
        ]
    else:
        table += [
            (job("#PBS -l nodes=2:bigmem"), "never", "there are 1"),
            (job("#PBS -l nodes=1:slow"), "never", "no node has slow"),
            (job("#PBS -l nodes=cn03"), "later", "1 down"),
        ]
    for request, when, reason in table:
        found = fit(SCHEDULERS[name], inventory, request)
        assert (found.when, reason in found.summary) == (when, True), (request, found.reasons)


@pytest.mark.parametrize("name", SCHEDULERS)
async def test_a_cluster_with_access_lists_and_a_node_that_never_reported(name):
    inventory = await survey(SCHEDULERS[name]).listing(answering(recorded(f"{name}-varied")))
    nodes = {node.name: node for node in inventory.nodes}
    assert (nodes["cn02"].state, nodes["cn02"].free_cpus, nodes["cn01"].jobs) == ("offline", 12, 2)
    assert (nodes["cn03"].state, nodes["cn03"].memory_bytes) == ("down", None)
    assert any("icelake" in feature for feature in nodes["gpu01"].features)
    assert [queue.name for queue in inventory.queues if not queue.allowed] == ["private"]
    # What that node has is not known.
    assert fit(SCHEDULERS[name], inventory, job(resources={"memory": "1T"})).when == "later"


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(
    "damage",
    [
        lambda output: CommandResult(0, "", ""),
        lambda output: CommandResult(0, output.stdout[: len(output.stdout) // 2], ""),
        lambda output: CommandResult(1, "", "cannot connect to server"),
    ],
)
async def test_a_failed_listing_is_no_empty_cluster(name, damage):
    with pytest.raises(SchedulerError):
        await replay(name, damage)


async def test_torques_devices_and_boards_are_counted():
    """Written after the formats in Torque's source, since the recorded cluster had no such devices."""
    gpu = "gpu[{}]=gpu_id=0000:0{}:00.0;gpu_product_name=Tesla K80;gpu_mode=Exclusive_Process;gpu_state={},"
    node = (
        "<Data><Node><name>phi</name><state>free</state><np>16</np><jobs>0-2,5/7.head,8/9[1].head</jobs>"
        "<status>totmem=80gb,availmem=70gb,physmem=64gb,loadave=3.5</status><gpus>2</gpus>"
        f"<gpu_status>{gpu.format(1, 5, 'Unallocated')}{gpu.format(0, 4, 'Exclusive')}"
        "driver_ver=384</gpu_status>"
        "<mic_status>mic[1]=mic_id=1;num_cores=61,mic[0]=mic_id=0;num_cores=61</mic_status>"
        "<total_sockets>2</total_sockets><num_node_boards>4</num_node_boards></Node></Data>"
    )
    inventory = await survey("torque").listing(answering(recorded("torque-varied") | {"nodes": node}))
    (phi,) = inventory.nodes
    assert (phi.free_cpus, phi.jobs, phi.load, phi.free_memory_bytes) == (11, 2, 3.5, 54 * GIB)
    assert (phi.free_gpus, phi.gpu_model, phi.gpu_mode) == (1, "Tesla K80", "Exclusive_Process")
    assert (phi.mics, phi.sockets, phi.numa_boards) == (2, 2, 4)
    assert [fit("torque", inventory, job(f"#PBS -l nodes=1:mics={n}")).when for n in (2, 3)] == [
        "now",
        "never",
    ]


async def test_the_vnodes_of_a_host_are_one_node_and_a_queue_may_own_nodes():
    def vnode(name, host, cpus, more=""):
        available = f"     resources_available.host = {host}\n     resources_available.ncpus = {cpus}\n"
        return f"{name}\n     state = free\n{available}{more}\n"

    nodes = vnode("a", "a", 0) + vnode("a[0]", "a", 8) + vnode("a[1]", "a", 8)
    nodes += vnode("b", "b", 4, "     queue = short\n")
    inventory = await survey("pbs").listing(answering(recorded("openpbs-varied") | {"nodes": nodes}))
    a, b = inventory.nodes
    assert (a.cpus, a.numa_boards, "short" in a.queues, b.queues) == (16, 2, False, ["short"])
    six = {"cpus_per_task": 6, "walltime": "5m"}
    assert [fit("pbs", inventory, job(queue=it, resources=six)).when for it in ("workq", "short")] == [
        "now",
        "never",
    ]


async def test_slurms_node_states_are_read_whatever_their_notes_hold():
    states = {
        "IDLE+CLOUD+POWERED_DOWN": "free",
        "IDLE+CLOUD+NOT_RESPONDING+POWERING_UP": "free",
        "IDLE+NOT_RESPONDING": "down",
        "DOWN*": "down",
        "DOWN+CLOUD+POWERED_DOWN": "down",
        "MIXED+DRAIN": "offline",
        "FUTURE": "offline",
        "IDLE+MAINTENANCE+RESERVED": "reserved",
        "UNKNOWN": "unknown",
        "SOMETHING_NEW": "unknown",
    }
    note = "   Reason=was State=IDLE CPUTot=1 [root@2026-12-31T08:00:00]\n"
    nodes = [slurm_node(f"n{n}", gpus=2, state=state, more=note) for n, state in enumerate(states)]
    rows = "RUNNING|batch|4|N/A|n[0-1]|None\nPENDING|batch|2|1-9:2%2||Priority\n"
    rows += "PENDING|batch|8|N/A||JobHeldUser\n"
    inventory = await listings.slurm(nodes, jobs=rows)
    assert {node.native_state: node.state for node in inventory.nodes} == states
    assert {(node.note, node.cpus, node.gpu_model) for node in inventory.nodes} == {
        ("was State=IDLE CPUTot=1", 8, "a100")
    }
    assert [node.jobs for node in inventory.nodes[:3]] == [1, 1, 0]
    (batch,) = inventory.queues
    assert (batch.running, batch.pending, batch.pending_cpus) == (1, 6, 10)


async def test_a_cloud_that_hides_its_nodes_rules_nothing_out():
    inventory = await listings.slurm(
        [slurm_node("n1")], partitions=["batch Default=YES State=UP TotalNodes=50"]
    )
    assert fit("slurm", inventory, job(resources={"nodes": 20})).when == "later"


def test_slurms_host_lists_and_resource_counts_are_expanded():
    assert hosts("r[1-2]n[08-09,11],gpu") == ["r1n08", "r1n09", "r1n11", "r2n08", "r2n09", "r2n11", "gpu"]
    assert len(hosts("n[1-999999999][1-999999999]")) == MAX_HOSTS
    counted = generic_resources("gpu:A100:2(IDX:0,3),gres/gpu:v100,mps:(null):0(IDX:N/A),bb:no_consume:4K")
    assert counted == {"gpu": 3, "gpu:a100": 2, "gpu:v100": 1, "mps": 0, "bb": 4096}


@pytest.mark.parametrize("scheduler", ["slurm", "pbs", "torque", "sge"])
async def test_ten_thousand_nodes_take_a_thousand_jobs_in_seconds(scheduler):
    answers, jobs = large.answers(scheduler), large.burst()
    began = time.process_time()
    inventory = await large.parse(scheduler, answers)
    decisions = large.place(scheduler, inventory, jobs)
    assert time.process_time() - began < 10
    assert len(inventory.nodes) == large.NODES
    assert all(isinstance(it, Chosen) for it in decisions)
    assert min(Counter(it.cluster for it in decisions)[name] for name in "ab") > 400


@pytest.mark.parametrize("option", ["nodelist", "exclude"])
async def test_a_list_of_a_billion_nodes_is_not_written_out(option):
    gc.collect()  # Collecting the garbage of earlier tests could take longer than the limit.
    inventory, began = await listings.slurm([slurm_node("n1")]), time.process_time()
    needs = survey("slurm").requirements(job(f"#SBATCH --{option}=n[0-999999999]"), inventory)
    assert "far more nodes" in needs.unclear
    assert time.process_time() - began < 0.1
