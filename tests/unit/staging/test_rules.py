"""Globs, keys and pieces of logs."""

import base64
import io
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from broker.jobs import endings, log_pieces
from broker.jobs.model import JobRecord, Outcome
from broker.jobs.phases import Phase
from broker.messages.files import Input, Output, StoredFile
from broker.messages.states import Refusal, State
from broker.staging import files
from broker.staging.globs import Globs
from tests.support.records import queued

TREE = ["a.nc", ".hidden", "b[1].txt", "out/b.nc", "out/c.txt", "out/deep/d.nc", "other/out/e.nc"]


def takes(glob, path):
    return Globs([glob]).takes(path)


def job(**fields):
    return JobRecord(uid="u", tenant="t", job_id="j", accepted_at=0, phase=Phase.LIVE, site="s", **fields)


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("*", ["a.nc", ".hidden", "b[1].txt"]),
        ("./out//*.nc", ["out/b.nc"]),
        ("**.nc", ["a.nc", "out/b.nc", "out/deep/d.nc", "other/out/e.nc"]),
        ("b[1].txt", ["b[1].txt"]),
        ("out/*", ["out/b.nc", "out/c.txt"]),
        ("out/*/", ["out/deep/d.nc"]),
        *(
            (glob, ["out/b.nc", "out/c.txt", "out/deep/d.nc"])
            for glob in ("out", "out/", "out/**", "out/**/**")
        ),
        *((glob, TREE) for glob in ("**", ".", "./")),
        ("A.NC", []),
    ],
)
def test_a_glob_takes_the_paths_that_it_matches(glob, expected):
    assert [path for path in TREE if takes(glob, path)] == expected


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    top = tmp_path_factory.mktemp("tree")
    for path in TREE:
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        (top / path).touch()
    return top


@given(
    st.lists(st.sampled_from(["**", "*", "out", "o*", "deep"]), max_size=4),
    st.sampled_from(["*", "*.nc", "[a-c].*", "?.txt"]),
)
def test_wildcards_mean_what_they_do_to_pathlib(tree, folders, name):
    glob = "/".join([*folders, name])

    assert {Path(path) for path in TREE if takes(glob, path)} == {
        path.relative_to(tree) for path in tree.glob(glob) if path.is_file()
    }


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (Input, {"path": "../x", "text": ""}),
        (Input, {"path": "/etc/x", "text": ""}),
        (Input, {"path": "folder/", "text": ""}),
        (Input, {"path": ".", "text": ""}),
        (Input, {"path": "x", "store": "s", "key": "a/../../b"}),
        (Output, {"glob": "out/../../*", "store": "s"}),
        (Output, {"glob": "/*", "store": "s"}),
        (Output, {"glob": "*", "store": "s", "prefix": "../"}),
    ],
)
def test_a_path_that_names_nothing_inside_is_refused(kind, fields):
    with pytest.raises(msgspec.ValidationError, match="must"):
        msgspec.convert(fields, kind)


@pytest.mark.parametrize(
    ("prefix", "keys"),
    [("a/b/", ("a/b/c/d", "a/b/X/c/d")), ("a/b-", ("a/b-c/d", "a/X/b-c/d")), ("./", ("c/d", "X/c/d"))],
)
def test_a_file_that_is_set_aside_stays_in_the_folder_of_its_prefix(prefix, keys):
    assert files.output_keys(prefix, "c/d", "X") == keys


def test_inputs_cannot_make_one_path_a_file_and_a_folder():
    assert files.folders_for({"a/b/c", "a/d"}, ["a/b/e"]) == [["a"], ["a/b"], ["a/b/e"]]
    with pytest.raises(files.Fault, match="a/b both"):
        files.folders_for({"a/b/c", "a/b"}, [])


def test_a_listing_of_outputs_fits_in_a_message():
    stored = [StoredFile(store="s", key="k" * 1000, size=1)] * 20_000

    assert 0.99 < len(msgspec.json.encode(files.listing(stored))) / files.MAX_LISTING_BYTES <= 1


def test_a_job_that_ends_while_requeued_is_collected_and_one_that_never_ran_is_not():
    (table, ran), (other_table, never) = queued(has_outputs=True), queued(has_outputs=True)
    ran.latest.start = ran.latest.requeued = 1
    endings.end(table, ran, ran, Outcome(State.CANCELLED))
    endings.end(other_table, never, never, Outcome(State.CANCELLED))

    assert (ran.state, never.state) == ("collecting", "cancelled")


@given(st.lists(st.binary(max_size=3) | st.text(max_size=3).map(str.encode)).map(b"".join), st.integers(4, 9))
def test_pieces_add_up_to_the_log(data, step):
    pieces = []
    while not (pieces and pieces[-1].end):
        offset = pieces[-1].next_offset if pieces else 0
        pieces.append(
            log_pieces.piece(log_pieces.Span(offset, data[offset : offset + step], len(data)), ended=True)
        )
        assert pieces[-1].end or pieces[-1].next_offset > offset

    assert "".join(piece.text for piece in pieces) == data.decode(errors="replace")
    assert b"".join(base64.b64decode(p.base64) if p.base64 else p.text.encode() for p in pieces) == data


@given(st.text("a\r\n").map(str.encode), st.integers(1, 5))
def test_the_last_lines_of_a_log_are_found(data, lines):
    assert data[log_pieces.start_of_last(lines, data) or 0 :] == b"".join(
        io.BytesIO(data).readlines()[-lines:]
    )


def test_a_missing_log_is_awaited_for_the_grace_period():
    ended = job(state=State.COMPLETED, outcome=Outcome(State.COMPLETED), time=100)

    assert not log_pieces.without_file(ended, ended, 0, 219, 120).end
    with pytest.raises(Refusal, match="no longer"):
        log_pieces.without_file(ended, ended, 0, 221, 120)
