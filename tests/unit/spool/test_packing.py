"""Packing folders, with the real scripts in a local shell."""

import subprocess
from types import SimpleNamespace

import pytest

from broker.jobs.model import BROKER, ENDED, WITHDRAWN
from broker.spool import folders, packing
from broker.ssh.shell import Answer, Frame, remote_code

UID = "00000000000000ff"
CLAIM = f"17\n\n{UID} status 0\n\n{UID} end\n"
LOGS = {"stdout.1": b"one\nend\n\0\xff", "stderr.1": b"", "stdout.10": b"ten\n" * 5000}


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "jobs" / UID
    for path in (folder, tmp_path / "inbox", tmp_path / "epochs"):
        path.mkdir(parents=True)
    for index in (1, 10):
        (folder / f"run.{index}").write_text(f"1\n/gone/a: b.{index}.out\n/gone/{index}.err\n\n\n")
    for name, text in {
        "try.1": CLAIM,
        "closed": "",
        "closed.1": "",
        "slurm.log": "x",
        "result": "\nfirst\n",
    }.items():
        (folder / name).write_text(text)
    (folder / "mark").symlink_to("17")
    return folder


def script(folder, lines, *scripts):
    head = f'say() {{ echo "$*"; }}; spool={folder.parents[1]} hb_spool={folder.parents[1]}'
    code = [remote_code(f"spool/scripts/{name}.sh") for name in ("spool", *scripts)]
    return "\n".join([head, *code, lines])


def sh(folder, lines, *scripts, shell="dash"):
    return subprocess.run([shell, "-c", script(folder, lines, *scripts)], capture_output=True).stdout


def pack(folder, logs="", **options):
    sh(folder, f"pack {UID} 17 '{logs}'; remove_packed", "pack", **options)
    return sorted(file.name for file in folder.iterdir())


@pytest.mark.parametrize("shell", ["dash", "bash"])
def test_all_that_is_needed_later_survives_in_one_file(folder, shell):
    assert pack(folder, shell=shell) == ["closed"]
    assert sh(folder, f"save_logs {UID} /gone 100", "workdir") == b"runs 2\n"
    for name, data in LOGS.items():
        (folder / name).write_bytes(data)
    for _ in range(2):  # The next holder of the lease may do it all again.
        (folder / "result").write_text("\nlast\n")
        assert pack(folder, "1", shell=shell) == ["closed"]
        for name, data in LOGS.items():
            stream, index = name.split(".")
            piece = sh(folder, f"read_log 0 {UID} .{index} {stream} 0 99999", "logs", shell=shell)
            assert piece == f"piece 0 {len(data)} 0 {len(data)}\n".encode() + data
    assert sh(folder, f"read_log 0 {UID} .1 stdout '' 2", "logs") == b"piece 0 10 8 2\n\0\xff"
    files = packing.files(sh(folder, f"packed {UID}").decode())
    assert files["try.1"] == CLAIM and set(files["result"].split()) == {"first", "last"}


# This runs the file `move` just before the call of `wc`, `sed` or `tail` that has this number, from 0.
INTERRUPT = """
before() {{
    call=0
    until mkdir {dir}/call.$call; do call=$((call + 1)); done
    [ $call != {number} ] || sh {dir}/move
}} </dev/null >/dev/null 2>&1
wc() {{ before; env wc "$@"; }}; sed() {{ before; env sed "$@"; }}; tail() {{ before; env tail "$@"; }}
"""


@pytest.mark.parametrize("shell", ["dash", "bash"])
@pytest.mark.parametrize("number", range(5))
@pytest.mark.parametrize(("done", "meanwhile"), [(0, 1), (0, 2), (1, 1), (2, 1)])
def test_a_log_that_moves_while_it_is_read_is_read_whole(folder, tmp_path, shell, number, done, meanwhile):
    (work := tmp_path / "work").mkdir()
    (work / "out").write_text("task 1\n")
    (folder / "run.1").write_text(f"1\n{work}/out\n{work}/err\n\n\n")
    packs = f"pack {UID} 17 1; remove_packed"
    moves = [f"save_logs {UID} {work} 100; remove_workdir {work}", packs, packs]
    sh(folder, "\n".join(moves[:done]), "workdir", "pack")
    (tmp_path / "move").write_text(script(folder, "\n".join(moves[done:][:meanwhile]), "workdir", "pack"))

    read = INTERRUPT.format(dir=tmp_path, number=number) + f"read_log 0 {UID} .1 stdout 5 99"
    assert sh(folder, read, "logs", shell=shell) == b"piece 0 7 5 2\n1\n"
    assert (tmp_path / "call.1").exists()


def test_a_late_duplicate_submits_nothing_and_a_script_that_resubmits_itself_stays(folder):
    (folder / "kept.1.sh").write_text("sbatch again")
    assert pack(folder) == ["closed", "kept.1.sh"]
    submit = f"hb_through=exec; submit {UID} 1 / script launch batch script.1.sh '' touch {folder}/submitted"
    assert sh(folder, submit, "submit") == f"packed {UID}\n".encode()
    assert sorted(file.name for file in folder.iterdir()) == ["closed", "kept.1.sh"]


def test_a_record_that_leaves_the_inbox_late_is_in_the_pack_and_makes_no_file(folder):
    record = f"{UID},17,1,1,5,0,exited,0"
    (folder.parents[1] / "inbox" / record).touch()
    pack(folder)
    sh(folder, f"keep_records {record}", "results")
    assert [file.name for file in folder.iterdir()] == ["closed"]
    assert record in packing.files(sh(folder, f"packed {UID}").decode())["result"].split()


def test_a_folder_that_cannot_be_packed_loses_nothing(folder):
    (folder / "stdout.1").write_text("a log")
    before = {file.name for file in folder.iterdir()}
    (folder / "packing").symlink_to("/dev/full")
    assert set(pack(folder, "1")) == before
    assert (folder / "closed").read_text() == ""
    (folder / "closed").unlink()
    (folder / "closed").symlink_to("/dev/full")
    assert set(pack(folder)) == before


@pytest.mark.parametrize("shell", ["dash", "bash"])
def test_folders_that_are_packed_together_each_keep_their_own_lines(folder, shell):
    uids = [f"{number:016x}" for number in range(5)]
    for uid in uids:
        (other := folder.with_name(uid)).mkdir()
        (other / "closed").touch()
        (other / "result").write_text(f"\nof {uid}\nwhole\n")
        (folder.parents[1] / "inbox" / f"{uid},17,,1,5").touch()
    lines = "".join(f"pack {uid} {number} ''; " for number, uid in enumerate([*uids, "gone"]))
    sh(folder, f"{lines}remove_packed", "pack", shell=shell)
    for number, uid in enumerate(uids):
        assert [file.name for file in folder.with_name(uid).iterdir()] == ["closed"]
        files = packing.files(sh(folder, f"packed {uid}").decode())
        assert files == {"mark": f"{number}\n", "result": f"{uid},17,,1,5\n\nof {uid}\nwhole\n"}


def test_a_pack_that_was_cut_short_is_made_again(folder):
    (folder / "closed").write_text("./mark:17\n./try.1:1")
    assert pack(folder) == ["closed"]
    assert packing.files(sh(folder, f"packed {UID}").decode())["try.1"] == CLAIM
    assert (folder / "closed").read_text().endswith("\nend\n")


def test_a_manifest_that_is_written_while_the_first_folder_is_packed_survives(folder):
    sh(folder, f"pack {UID} 17 '' 1; keep_manifest {UID} second; remove_packed", "pack", "submit")
    assert sorted(file.name for file in folder.iterdir()) == ["closed", "result"]
    assert pack(folder) == ["closed"]
    assert "sent second" in packing.files(sh(folder, f"packed {UID}").decode())["result"]


async def read_back(folder):
    async def call(lines):
        script = "\n".join(["hb_key=@", remote_code("ssh/scripts/frames.sh"), *lines])
        parts = sh(folder, script).split(b"\n@ ")[1:]
        frames = [(head.decode().split(), body) for head, _, body in (one.partition(b"\n") for one in parts)]
        return Answer([Frame(kind, fields, body) for (kind, *fields), body in frames], 0)

    return (await folders.read(SimpleNamespace(call=call), None, [UID]))[UID]


@pytest.mark.parametrize("first", [BROKER, WITHDRAWN, ENDED])
@pytest.mark.parametrize("holder", [BROKER, ""])
async def test_a_run_lock_keeps_the_reason_for_which_it_was_first_taken(folder, first, holder):
    for name in ("mark", "try.1"):
        (folder / name).unlink()
    for name in (first, BROKER, WITHDRAWN, ENDED):
        assert sh(folder, f"mark {UID} {name}").split()[2] == b"broker"
    before = await read_back(folder)
    assert (before.holder, before.cancelled, before.withdrawn) == (
        BROKER,
        first == BROKER,
        first == WITHDRAWN,
    )
    sh(folder, f"pack {UID} '{holder or BROKER * (first == BROKER)}' ''; remove_packed", "pack")
    assert not (folder / "mark").exists() and await read_back(folder) == before


async def test_a_cancel_of_a_job_that_has_started_is_kept(folder):
    (folder / "try.1").unlink()
    assert not (await read_back(folder)).cancelled
    sh(folder, f"keep_cancels {UID}", "results")
    assert (await read_back(folder)).cancelled
