"""Exchanges with a Slurm that has a submit filter and enforces its limits, as centres' do."""

import re
import signal
from pathlib import Path

import pytest

from broker.config import Cluster
from broker.executors.interface import (
    Accepted,
    AccountingQuery,
    CommandResult,
    Deferred,
    Rejected,
    SchedulerError,
    Unclear,
)
from broker.executors.slurm.inventory.reader import SlurmInventoryReader
from broker.ssh.shell import remote_code
from sandbox import keeper
from tests.unit.executors.recorder import PREFIX, TAG, answering, by_index, plan

REFUSED = [
    *("-p nope", "-A nope", "--qos nope", "--gres=fpga:1", "-C nope", "-w nope", "--reservation=nope"),
    *("-L nope", "-L matlab:99", "-d garbage", "-t garbage", "--mem=lots", "--array=1-99999", "--array=x"),
    *("--no-such-flag", "--nice=-5", "--begin=garbage", "--deadline=2020-01-01", "--mem=1G --mem-per-cpu=1G"),
    *("--qos tiny -t 60", "--qos tiny -t 5 -n 8"),
    *("--mem=9T", "--gres=gpu:9", "-p short -t 120", "-N9", "-n 9999", "--gres=gpu:1,gpu:1 -N9"),
    *("-m nope", "-N x", "-c 0", "--signal=nope", "--mail-type=nope", "--hint=nope", "--exclusive=nope"),
    *("-J spent", "-J silent", "-J error", "-J one", "-x nope", "--tmp=9T", "-t 5 --time-min=9"),
]


@pytest.fixture(scope="module")
def cluster_options(version):
    lines = [
        *("EnforcePartLimits=ALL", "MaxJobCount=100", "MaxArraySize=10001"),
        "PartitionName=closed Nodes=ALL State=DRAIN",
        "PartitionName=whole Nodes=ALL OverSubscribe=EXCLUSIVE",
        "SlurmctldParameters=enable_expedited_requeue" if version == "26.05" else "",
    ]
    return {
        "extra_conf": "\n".join(lines),
        "extra_dbd_conf": "MaxQueryTimeRange=2-0",
        "job_submit": (Path(__file__).parents[3] / "integration/slurm" / "job_submit.lua").read_text(),
    }


async def sbatch(site, options, *, launcher=""):
    output = await site.run(f"{launcher}sbatch --output=/dev/null --wrap=true {options}")
    return site.executor.submit_result(output), output.stderr.strip()


async def test_the_id_is_read_from_each_form_of_the_answer(site):
    forms = ("", "--parsable", "--parsable -M lab", "-M lab", "--parsable -N2 -n1")
    receipts = [(await sbatch(site, f"--hold {options}"))[0] for options in forms]
    first = int(receipts[0].native_id)
    assert receipts == [Accepted(str(first + number)) for number in range(len(forms))]


async def test_a_lasting_refusal_keeps_slurms_words(site):
    answers = {options: await sbatch(site, f"--parsable {options}") for options in REFUSED}
    assert {
        options: receipt for options, (receipt, words) in answers.items() if receipt != Rejected(words)
    } == {}
    assert "allocation of this project is spent" in answers["-J spent"][1]


async def test_text_that_is_too_long_for_slurm_is_rejected(site):
    for option in ("-J ", "--comment="):
        receipt, words = await sbatch(site, f"{option}$(printf %01100d 0)")
        assert receipt == Rejected(words)
    # Repeats make a list of 4,096 or 4,097 characters, while the array stays small.
    repeats = "$(yes 1, | head -n 2047 | tr -d '\\n')"
    receipt, _ = await sbatch(site, f"--hold --array={repeats}10")
    assert isinstance(receipt, Accepted)
    receipt, words = await sbatch(site, f"--hold --array={repeats}100")
    assert receipt == Rejected(words) and "too long" in words


async def test_a_passing_refusal_is_tried_again(site):
    receipt, words = await sbatch(site, "-p closed")
    assert receipt == Deferred(words)
    for _ in range(2):
        await site.submit(hold=True, qos="tiny", resources={"walltime": "5m"})
    receipt, words = await sbatch(site, "--qos tiny -t 5")
    assert receipt == Deferred(words) and "QOSMaxSubmitJobPerUserLimit" in words
    het = "#SBATCH --qos tiny -t 5\n#SBATCH hetjob\n#SBATCH --qos tiny -t 5\ntrue"
    assert isinstance(await site.offer(het), Deferred)


async def test_a_heterogeneous_job_that_exceeds_the_submit_limit_only_as_a_whole_is_not_rejected(site):
    await site.submit(hold=True, qos="tiny", resources={"walltime": "5m"})
    het = "#SBATCH --qos tiny -t 5\n#SBATCH hetjob\n#SBATCH --qos tiny -t 5\ntrue"
    assert isinstance(await site.offer(het), Accepted | Deferred)


async def test_a_full_controller_is_a_reason_to_wait(site):
    too_many = "--hold --array=1-200"
    receipt, _ = await sbatch(
        site, too_many, launcher=f"{remote_code('executors/slurm/retries.sh')}without_retries "
    )
    assert isinstance(receipt, Deferred) and "full" in receipt.message and not receipt.down
    # Stopped at any later time, sbatch may have been in the middle of another request.
    receipt, _ = await sbatch(site, too_many, launcher="timeout 2 ")
    assert isinstance(receipt, Unclear) and "full" in receipt.message
    # These are the words with which sbatch gives up after two minutes.
    answer = await site.run(f"sbatch --test-only --wrap=true {too_many}")
    words = answer.stderr.replace("allocation failure", "sbatch: error: Batch job submission failed")
    assert isinstance(site.executor.submit_result(CommandResult(1, "", words)), Deferred)


async def test_whatever_may_have_made_a_job_is_in_doubt(site):
    for options in ("--hold --parsable --quiet", "--test-only"):
        receipt, _ = await sbatch(site, options)
        assert isinstance(receipt, Unclear)
    if site.live:
        keeper.send(site.live.pids["slurmctld"], signal.SIGSTOP)
    try:
        receipt, words = await sbatch(site, "--hold")
        with pytest.raises(SchedulerError, match="timed out"):
            await site.poll()
    finally:
        if site.live:
            keeper.send(site.live.pids["slurmctld"], signal.SIGCONT)
    assert isinstance(receipt, Unclear)
    # A site's plugin may repeat the user's text ahead of the controller's answer.
    echoed = CommandResult(1, "", f"sbatch: error: Invalid partition name\n{words}")
    assert isinstance(site.executor.submit_result(echoed), Unclear)


async def test_jobs_are_found_after_a_filter_has_rewritten_their_comment_and_output(site):
    job = await site.submit(name="rewritten", hold=True)
    array = await site.submit(name="rewritten", hold=True, array={"start": 1, "end": 3})
    rows = await site.executor.queue(site.run, PREFIX, [])
    assert "billed to physics" in site.outputs[-1].stdout
    assert {row.native_id: row.tag for row in rows} == {it: site.tag(it) for it in (job, array)}
    assert by_index(rows).keys() == {1, 2, 3}

    # The row that remains of the array names no task, and must not be read as the end of every task.
    site.by_hand(f"scancel '{array}_[1-3]'")
    rows = await site.executor.queue(site.run, PREFIX, [])
    assert all(row.indexes for row in rows if row.native_id == array)


async def test_a_search_wider_than_accounting_allows_is_made_in_parts(site):
    job = await site.submit()
    await site.accounted(job)
    since = int((await site.run("date +%s")).stdout) - 5 * 86400
    for _ in range(2):
        asked = len(site.outputs)
        (row,) = await site.executor.history(site.run, [AccountingQuery(site.tag(job), None, since)])
        assert (row.native_id, row.state) == (job, "ended")
    assert any("Too wide" in output.stderr for output in site.outputs[:asked])
    assert len(site.outputs) == asked + 1


async def test_an_expedited_requeue_is_waiting(site):
    if site.version != "26.05":
        assert isinstance(await site.offer("#SBATCH --requeue=expedite\ntrue"), Rejected)
        return
    job = await site.submit("#SBATCH --requeue=expedite -w n3\nsleep 600")
    await site.seen(running=[job])
    site.admin("scontrol update NodeName=n3 State=DRAIN Reason=test")
    site.admin("scontrol update NodeName=n3 State=DOWN Reason=test")
    rows = await site.seen(queued=[job])
    site.admin("scontrol update NodeName=n3 State=RESUME || true")
    assert (rows[job].record.native_state, rows[job].record.restarts) == ("EXPEDITING", 1)


async def test_the_inventory_and_the_dry_run_show_what_the_site_allows(site):
    site.admin(f"sacctmgr -i modify user {site.live and site.live.account.user} set MaxJobs=7")
    needs = {"gpus": 1, "cpus_per_task": 2, "memory": "1G"}
    job = await site.submit("#SBATCH -L matlab:3\nsleep 600", resources=needs)
    await site.seen(running=[job])
    surveyor = SlurmInventoryReader(Cluster(scheduler="slurm", host="login"))
    inventory = await surveyor.listing(site.run, thorough=True)
    listing = site.outputs[-3:]

    node = inventory.nodes[0]
    assert (node.name, node.free_cpus, node.gpus, node.free_gpus, node.jobs) == ("n1", 62, 2, 1, 1)
    assert (node.memory_bytes - node.free_memory_bytes, node.features) == (1024**3, ["fast"])
    queues = {queue.name: (queue.state, queue.max_walltime_seconds) for queue in inventory.queues}
    assert queues == {
        "batch": ("open", 86400),
        "short": ("open", 1800),
        "closed": ("disabled", None),
        "whole": ("open", None),
    }
    assert inventory.shared["licences of matlab"].free == 1
    assert inventory.shared["jobs under the quota of the login in account physics"].free == 6
    assert inventory.setting("qos", "tiny")["MaxWallPJ"] == "10"
    assert inventory.setting("login")["default_account"] == "physics"
    for queue, exclusive in (("whole", True), ("batch", False)):
        (option,) = surveyor.requirements(plan(site.executor, queue=queue), inventory).options
        assert option.parts[0].exclusive is exclusive

    for _ in range(2):
        await site.submit(hold=True, qos="tiny", resources={"walltime": "5m"})
    for fields, when in (
        ({"name": "two words"}, "now"),
        ({"qos": "tiny", "resources": {"walltime": "5m"}}, "later"),
        ({"array": {"start": 1, "end": 200}}, "later"),
        ({"name": "spent"}, "never"),
        ({"resources": {"gpus": 9}}, "never"),
    ):
        assert (await surveyor.dry_run(site.run, plan(site.executor, **fields))).when == when, fields

    for old, new, command in (
        ("State=MIXED", "State=NEW", "scontrol show node"),
        ("CPUAlloc=2 ", "CPUAlloc=two ", "scontrol show node"),
        ("State=DRAIN", "State=NEW", "scontrol show partition"),
        ("MaxTime=00:30:00", "MaxTime=short", "scontrol show partition"),
        ("Free=1", "Free=one", "scontrol show licenses"),
        ("RUNNING|", "NEW|", "squeue"),
        ("MaxJobs=7(1)", "MaxJobs=seven", "scontrol show assoc_mgr"),
        ("lab|chem|", "lab|chem|more|", "sacctmgr"),
    ):
        await surveyor.listing(answering(*(it.stdout.replace(old, new) for it in listing)), thorough=True)
        assert site.complaints(re.split("[=|]", new.strip(" |"))[-1]) == [command]


async def test_a_dead_database_is_no_answer(site):
    """This comes last in the file, since the database stays down."""
    if site.live:
        site.live.daemons.stop("slurmdbd")
    for ask in (site.executor.history, site.executor.usage):
        with pytest.raises(SchedulerError, match="Connection refused"):
            await ask(site.run, [AccountingQuery(TAG, "1", 0)])
    receipt, words = await sbatch(site, "--hold -M lab")
    assert receipt == Deferred(words, down=True)
