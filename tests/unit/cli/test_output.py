"""Other people's text stays text."""

import csv
import io
import json

from broker.cli.render import describe, output
from broker.cli.user import submit, usage
from broker.messages.inventory import Verdict
from broker.messages.replies import Explanation, UsageRow

NASTY = "[red]:smile:\x1b]0;title\x07\x9b2J\u202e\n日本"


def test_escapes_and_markup_are_shown_and_not_obeyed(capsys):
    output.say(NASTY)
    output.table(("A", "EMPTY", "B"), [("日本", None, NASTY), ("x", "", 0)])
    shown = r"[red]:smile:\x1b]0;title\x07\x9b2J\u202e\n日本"
    assert capsys.readouterr().out.splitlines() == [shown, "A     B", f"日本  {shown}", "x     0"]


def test_json_is_exact_and_has_no_control_characters(capsys):
    output.print_json({"name": NASTY})
    printed = capsys.readouterr().out
    assert json.loads(printed) == {"name": NASTY}
    assert printed.removesuffix("\n").isprintable()


def test_a_spreadsheet_finds_no_formula_in_usage():
    labels = ["=1+1", " +1", "-1", "@SUM(A1)", "\t=1", 'a;=1,"b"\n', None]
    rows = [UsageRow(group={"label:x": label}, jobs=2, core_hours=0.5) for label in labels]
    sheet = usage.as_csv(["label:x"], rows)
    header, *read = csv.reader(io.StringIO(sheet, newline=""))
    assert header[:4] == ["label:x", "jobs", "core_hours", "gpu_hours"]
    assert [row[0] for row in read] == ["'=1+1", "' +1", "'-1", "'@SUM(A1)", "'\t=1", 'a;=1,"b"\n', ""]
    assert {tuple(row[1:4]) for row in read} == {("2", "0.5", "")}


def test_an_explanation_keeps_its_line_breaks(capsys):
    verdict = Verdict(cluster="a", verdict="never", reasons=["one\ntwo"])
    submit._show(Explanation(message="it waits\nfor a reason", clusters=[verdict]))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines == ["it waits", "for a reason", "CLUSTER STARTS WHY", "a never one", "two"]


def test_a_bar_is_neither_empty_nor_full_by_rounding():
    filled = [describe.bar(used, 1000).plain.count("█") for used in (0, 1, 500, 999, 1000, 1200)]
    assert filled == [0, 1, 5, 9, 10, 10]
