"""What Son of Grid Engine 8.1.9 said when run by hand, and the same answers in other Grid Engines' forms."""

import os
import subprocess
from datetime import UTC, datetime

import pytest

from broker.executors import unreadable
from broker.executors.interface import (
    Accepted,
    AccountingQuery,
    CommandResult,
    Deferred,
    Rejected,
    SchedulerError,
    Target,
    Unclear,
)
from tests.unit.executors.recorder import PREFIX, TAG, answering, captured, executor

SAID = captured("sge", "by_hand")
LISTING = SAID["all_xml_requests"].stdout.replace("<full_job_name>", f"<full_job_name>{TAG}.")
read = executor("sge").submit_result


@pytest.mark.parametrize(
    ("case", "native_id"),
    [("terse", "1"), ("not_terse", "2"), ("array_terse", "3"), ("array_not_terse", "4")],
)
def test_the_id_is_read_from_each_form_of_the_answer(case, native_id):
    assert read(SAID[case]) == Accepted(native_id)


@pytest.mark.parametrize("case", ["repeated_option", "duplicate_in_script"])
def test_warnings_come_before_the_id(case):
    warning, *_, last = SAID[case].stdout.strip().split("\n")
    assert "warning" in warning
    assert read(SAID[case]) == Accepted(last)


@pytest.mark.parametrize("case", [case for case in SAID if case.startswith("refused")])
def test_a_lasting_refusal_keeps_the_schedulers_words(case):
    receipt = read(SAID[case])
    assert isinstance(receipt, Rejected)
    assert SAID[case].stderr.strip().split("\n")[0].strip() in receipt.message


@pytest.mark.parametrize(
    ("case", "down"),
    [("max_u_jobs", False), ("max_jobs", False), ("qmaster_down_qsub", True), ("no_sge_root_qsub", True)],
)
def test_a_passing_refusal_is_tried_again(case, down):
    receipt = read(SAID[case])
    assert isinstance(receipt, Deferred) and receipt.down == down


@pytest.mark.parametrize(
    "output",
    [
        SAID["qmaster_frozen_qsub"],
        SAID["account_space"],
        CommandResult(0, "", ""),
        CommandResult(3, "12\n", ""),
        CommandResult(1, "", "new words"),
    ],
)
def test_whatever_may_have_made_a_job_is_in_doubt(output):
    assert isinstance(read(output), Unclear)


@pytest.mark.parametrize("case", ["no_sge_root", "wrong_cell"])
async def test_a_cell_that_is_not_set_up_says_how_to_mend_it(case):
    with pytest.raises(SchedulerError, match=r"settings\.sh"):
        await executor("sge").version(answering(SAID[case]))


async def polled(listing):
    # Then come the details, and the list of users' holds.
    return await executor("sge").queue(answering(listing, "", SAID["empty"]), PREFIX, [])


async def test_each_state_in_qstat_is_understood():
    assert {row.record.native_state: row.state for row in await polled(LISTING)} == {
        **dict.fromkeys(("r", "hr", "Rr"), "running"),
        **dict.fromkeys(("s", "S"), "suspended"),
        **dict.fromkeys(("qw", "Rq"), "queued"),
        "hqw": "held",
        "Eqw": "stuck",
        "dr": "busy",
    }
    assert await polled(SAID["empty"]) == []


@pytest.mark.parametrize(
    ("old", "new", "seen"),
    [
        ("<state>r</state>", "<state>f</state>", "busy"),
        ("<state>r</state>", "", "busy"),
        ("<slots>1</slots>", "<slots>\x01\ufffd & many", "running"),
    ],
)
async def test_one_unreadable_row_spoils_no_other(old, new, seen):
    with unreadable.collect() as odd:
        _, *others = await polled(LISTING)
        first, *rest = await polled(LISTING.replace(old, new, 1))
    assert (first.state, rest) == (seen, others)
    assert [row.command for row in odd] == ["qstat"]


async def test_a_row_without_a_number_matters_only_if_it_may_be_ours():
    nameless = LISTING.replace("JB_job_number", "other", 2)
    assert await polled(nameless.replace(f"{TAG}.", "", 1)) == (await polled(LISTING))[1:]
    with unreadable.collect() as odd:
        first, second, *rest = await polled(nameless)
    assert (first.native_id, first.tag, [second, *rest]) == ("", TAG, (await polled(LISTING))[1:])
    assert [row.text.partition(",")[0] for row in odd] == ["JB_job_number=(missing)"]


@pytest.mark.parametrize("names", [("job_list",), ("JB_job_number", "JB_name", "full_job_name")])
async def test_a_listing_in_an_unknown_form_never_looks_empty(names):
    listing = LISTING
    for name in names:
        listing = listing.replace(name, "new")
    with unreadable.collect() as odd, pytest.raises(SchedulerError):
        await polled(listing)
    assert odd


@pytest.mark.parametrize(
    "listing", ["", LISTING[:3000], LISTING[: LISTING.rindex("<job_list")], CommandResult(1, LISTING, "")]
)
async def test_a_listing_cut_short_is_no_answer(listing):
    with pytest.raises(SchedulerError):
        await polled(listing)


async def test_univas_listing_is_read_like_ours():
    univa = LISTING.replace("</JAT_start_time>", ".652</JAT_start_time>")
    ours, theirs = (
        (await polled(LISTING))[0],
        (await polled(univa.replace("<slots>", "<jclass_name></jclass_name><slots>")))[0],
    )
    assert theirs.record.started_at == ours.record.started_at.replace(microsecond=652_000)
    assert (theirs.state, theirs.record.cpus) == ("running", 1)


def entry(**changes):
    """A recorded qacct entry with some fields rewritten."""
    rule, *lines = SAID["qacct_exit_3"].stdout.strip().split("\n")
    fields = dict(line.split(None, 1) for line in lines) | {"jobname": f"{TAG}.job", "jobnumber": 7} | changes
    return "\n".join([rule, *(f"{name:12} {value}" for name, value in fields.items()), ""])


@pytest.fixture
def qacct(tmp_path):
    """Makes a `RunCommand` that passes text through the executor's real filter, as the output of qacct."""

    def playing(text, status=0):
        (tmp_path / "said").write_text(text)

        async def run(command):
            script = f"qacct() {{ cat said; return {status}; }}\n{command}"
            done = subprocess.run(
                ["sh", "-c", script], cwd=tmp_path, env={"PATH": os.defpath}, capture_output=True, text=True
            )
            return CommandResult(done.returncode, done.stdout, done.stderr)

        return run

    return playing


async def end(run):
    (row,) = await executor("sge").history(run, [AccountingQuery(TAG, "7", 0)])
    return row


@pytest.mark.parametrize(
    ("moment", "microsecond"),
    [
        ("Thu Jun 11 13:22:28 2020", 0),
        ("06/11/2020 13:22:28.652", 652_000),
        ("2020-06-11 13:22:28.652123", 652_123),
    ],
)
async def test_each_form_of_time_in_accounting_is_read(qacct, moment, microsecond):
    row = await end(
        qacct(entry(end_time=moment, ru_wallclock="314.272", wallclock="315.1", submit_cmd="qsub x"))
    )
    assert row.record.ended_at == datetime(2020, 6, 11, 13, 22, 28, microsecond, UTC)
    assert (row.exit_code, row.usage.elapsed_seconds) == (3, 314.272)


@pytest.mark.parametrize(
    ("changes", "seen", "reason"),
    [
        ({"failed": "44  : execd enforced h_rt limit", "deleted_by": "execd@n1"}, "ended", "time_limit"),
        ({"failed": "46  : execd enforced h_vmem limit"}, "ended", "out_of_memory"),
        ({"failed": "100 : assumedly after job", "deleted_by": "me@login"}, "cancelled", None),
        ({"failed": "100 : assumedly after job", "deleted_by": "NONE"}, "ended", None),
    ],
)
async def test_univas_endings_have_their_reasons(qacct, changes, seen, reason):
    row = await end(qacct(entry(exit_status=137, **changes)))
    assert (row.state, row.reason) == (seen, reason)


async def test_success_needs_both_fields_to_be_zero(qacct):
    row = await end(qacct(entry(failed="19  : before writing exit_status", exit_status=0)))
    assert (row.exit_code, row.reason) == (None, "node_failure")


async def test_one_unreadable_entry_spoils_no_other(qacct):
    text = (
        entry(jobnumber=6, failed="?", exit_status="")
        + entry(jobnumber="?")
        + entry(start_time="soon", cpu="n/a")
    )
    with unreadable.collect() as odd:
        row = await end(qacct(text))
    assert [row.text.partition(",")[0] for row in odd] == ["failed=?", "jobnumber=?", "start_time=soon"]
    assert (row.exit_code, row.record.started_at) == (3, None)


async def test_a_renamed_job_is_told_from_others_with_its_id_by_its_submit_time(qacct):
    text = "".join(
        entry(jobname="renamed", qsub_time=f"Thu Jun 11 13:22:{second} 2020", exit_status=second)
        for second in (10, 20, 30)
    )
    submitted = datetime(2020, 6, 11, 13, 22, 20, tzinfo=UTC).timestamp()
    sought = [AccountingQuery(TAG, "7", submitted - 120, "", (submitted - 2, submitted + 2))]
    (row,) = await executor("sge").history(qacct(text), sought)
    assert (row.tag, row.exit_code) == (TAG, 20)


async def test_accounting_that_lags_is_told_from_accounting_that_fails(qacct):
    sge, sought = executor("sge"), [AccountingQuery(TAG, "7", 0)]
    assert await sge.usage(qacct(f"error: job name {TAG}.* not found\n", 1), sought) == {}
    assert (await sge.usage(qacct(entry()), sought)).keys() == {Target("7")}
    assert await sge.history(qacct("no jobs running since startup\n", 1), sought) == []
    with pytest.raises(SchedulerError):
        await sge.history(qacct(entry(), 139), sought)
