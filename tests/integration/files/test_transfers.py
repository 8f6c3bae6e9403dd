"""Real jobs with S3 and a local directory: many files, large ones, links, odd names and refusals."""

import asyncio
import hashlib
import json
import random
import stat
from pathlib import Path

import pytest

from tests.support import GATE, Rig, until

LARGE = random.Random(7).randbytes(20 * 1024**2 + 5)
MANY = 1000


def out(glob, store="s3", **fields):
    return {"glob": glob, "store": store, **fields}


def fetch(path, key, store="s3"):
    return {"path": path, "store": store, "key": key}


def text(path, content="new"):
    return {"path": path, "text": content}


LINKS = """
mkdir -p real/deep; echo mine >real/file
ln -s real/file inner; ln -s real folder; ln -s .. real/deep/loop
ln -s ~/private/secret leak; ln -s ~/private exit; ln -s nowhere dangling; ln -s circle circle; mkfifo pipe
"""
MODES = [text("d/plain"), text("tool") | {"executable": True}]
JOBS = {
    "modes": {"inputs": MODES},
    "named": {"workdir": "named/here", "inputs": MODES},
    "below": {"script": "#SBATCH --chdir=sub\ntrue", "inputs": MODES},
    "first": {
        "script": "sha256sum large >sum",
        "inputs": [fetch("large", "given/large")],
        "outputs": [out("sum"), out("large")],
    },
    "second": {
        "script": "cd earlier && sha256sum -c sum",
        "cluster": "sge",
        "after": [{"job_id": "first"}],
        "inputs": [fetch("earlier/", "first/")],
    },
    "many": {"inputs": [fetch("in/", "many/", "local")], "outputs": [out("in/**")]},
    "loose": {
        "script": "find . ! -name 'loose.*' | sort; cat set/a; [ -d set/hollow ]",
        "inputs": [fetch("set", "given/set"), fetch("into/", "./given//set/a"), text("set/a", "later")],
    },
    "links": {
        "script": LINKS,
        "stdout": "/dev/null",
        "stderr": "/dev/null",
        "outputs": [out("**", best_effort=True), out("*/secret", prefix="links/", best_effort=True)],
    },
    "swept": {"script": LINKS, "outputs": [out("real/file", "local")], "remove_workdir": True},
    "typo": {"script": "touch result", "outputs": [out("resutl")], "remove_workdir": True},
    "elsewhere": {
        "script": "#SBATCH --chdir=~/precious\ntouch result",
        "outputs": [out("result")],
        "remove_workdir": True,
    },
    "names": {
        "script": r"""mkdir n; cd n; touch "$(printf 'caf\351')" "$(printf 'two\nlines')" 'a?b#c&d+e f'""",
        "outputs": [out("n", best_effort=True)],
    },
    "through": {"workdir": "prepared", "inputs": [text("exit/planted")]},
    "over": {"workdir": "prepared", "script": "cat leak real/x", "inputs": [text("leak"), text("folder/x")]},
    "onto": {"workdir": "prepared", "inputs": [text("real")]},
    "unwritable": {"workdir": "sealed/x", "inputs": [text("x")]},
    "under-a-file": {"workdir": "private/secret/x", "inputs": [text("x")]},
    "read-link": {"inputs": [fetch("x", "exit/secret", "local")]},
    "list-link": {"inputs": [fetch("x/", "holder/", "local")]},
    "write-link": {
        "script": "touch result",
        "outputs": [out("result", "local", prefix="exit/"), out("result")],
        "remove_workdir": True,
    },
    "write-link-after-failure": {"script": "touch x; exit 4", "outputs": [out("x", "local", prefix="exit/")]},
}


@pytest.fixture(scope="module")
async def site(servers, bucket, tmp_path_factory):
    local, outside = tmp_path_factory.mktemp("store"), tmp_path_factory.mktemp("outside")
    (outside / "secret").write_text("secret")
    (local / "holder").mkdir()
    (local / "exit").symlink_to(outside)
    (local / "holder/exit").symlink_to(outside)
    for number in range(MANY):
        (local / f"many/{number % 10}").mkdir(parents=True, exist_ok=True)
        (local / f"many/{number % 10}/{number}").write_text(f"file {number}")
    bucket.objects.put("given/large", LARGE)
    bucket.objects.put("given/set/a", b"a")
    bucket.objects.put("given/set/empty", b"")
    assert bucket.server._request("PUT", f"/{bucket.url.removeprefix('s3://')}/given/set/hollow/") == 200
    account = servers.account("slurm", "f")
    account.run(
        f"set -e; mkdir private prepared; mkdir -m 500 sealed; echo secret >private/secret; "
        f"cd prepared; {LINKS}",
        check=True,
    )
    clusters = {"slurm": servers.table("slurm", account), "sge": servers.table("sge")}
    async with Rig(servers, clusters, stores={"s3": bucket.table(), "local": {"url": str(local)}}) as rig:
        rig.account, rig.outside = account, outside
        statuses = await asyncio.gather(
            *(rig.run(job_id=name, timeout=120, **job) for name, job in JOBS.items())
        )
        rig.ends = dict(zip(JOBS, statuses, strict=True))
        yield rig


def test_one_jobs_outputs_are_the_next_ones_inputs_on_another_cluster(site, bucket):
    assert (site.ends["second"].state, site.ends["second"].cluster) == ("completed", "sge")
    assert bucket.read("first/sum").decode() == f"{hashlib.sha256(LARGE).hexdigest()}  large\n"
    assert bucket.read("first/large") == LARGE


async def test_an_event_sums_up_many_files_and_get_lists_them(site, bucket):
    sizes = {f"many/in/{n % 10}/{n}": len(f"file {n}") for n in range(MANY)}
    summary = site.events.changes("many")[-1]["outputs"]

    assert (summary["count"], summary["size"], len(summary["files"])) == (MANY, sum(sizes.values()), 20)
    assert {file.key: file.size for file in site.ends["many"].outputs.files} == sizes
    assert bucket.keys("many") == sorted(sizes)
    assert bucket.read("many/in/7/777") == b"file 777"


async def test_slashes_may_be_left_out_and_a_later_input_wins(site):
    names = [".", "./into", "./into/a", "./set", "./set/a", "./set/empty", "./set/hollow"]

    assert site.ends["loose"].state == "completed"
    assert (await site.read(site.ends["loose"])).split() == [*names, "later"]


def test_outputs_follow_only_links_that_stay_in_the_working_directory(site, bucket):
    status = site.ends["links"]

    assert status.state == "completed"
    assert bucket.keys("links") == ["links/folder/file", "links/inner", "links/real/file"]
    assert bucket.read("links/inner") == b"mine\n"
    assert [remark.partition(":")[0] for remark in status.outputs.skipped] == [
        "circle", "dangling", "exit", "folder/deep/loop", "leak", "pipe", "real/deep/loop",
    ]  # fmt: skip


async def test_no_input_is_written_through_a_link_that_leads_out(site):
    assert (site.ends["through"].state, site.ends["through"].reason) == ("failed", "staging")
    assert "exit leads out of the working directory" in site.ends["through"].message
    assert await site.read(site.ends["over"]) == "newnew"
    assert await site.sh("ls private; cat private/secret") == "secret\nsecret\n"


def test_an_input_that_cannot_be_written_fails_the_job_at_once(site):
    causes = {
        "onto": "a folder on",
        "unwritable": "Permission denied",
        "under-a-file": "secret is not a folder",
    }

    for name, cause in causes.items():
        assert (site.ends[name].state, site.ends[name].reason) == ("failed", "staging")
        assert cause in site.ends[name].message


def test_no_link_leads_out_of_a_local_store(site):
    for name in ("read-link", "list-link", "write-link"):
        assert (site.ends[name].state, site.ends[name].reason) == ("failed", "staging")
        assert "leads out of the store" in site.ends[name].message
    assert [path.name for path in site.outside.iterdir()] == ["secret"]


def test_a_failed_upload_keeps_the_exit_code_and_the_files_and_says_so(site):
    fine, failed = site.ends["write-link"], site.ends["write-link-after-failure"]

    assert (fine.exit_code, failed.exit_code, failed.reason) == (0, 4, "exit_code")
    assert all("still on the cluster" in end.message and end.outputs.error for end in (fine, failed))
    assert [(file.store, file.key) for file in fine.outputs.files] == [("s3", "write-link/result")]
    assert Path(fine.workdir, "result").exists()


def test_removing_a_working_directory_follows_no_link(site):
    assert (site.ends["swept"].state, site.ends["swept"].message) == ("completed", None)
    assert not Path(site.ends["swept"].workdir).exists()
    assert (site.account.home / "private/secret").exists()


@pytest.mark.parametrize(
    ("name", "why"), [("typo", "resutl matched no file"), ("elsewhere", "not the default")]
)
def test_a_working_directory_is_kept_when_there_is_doubt(site, name, why):
    assert site.ends[name].state == "completed"
    assert why in site.ends[name].message
    assert Path(site.ends[name].workdir, "result").exists()


def test_names_that_no_key_can_hold_are_escaped(site, bucket):
    keys = ["names/n/a?b#c&d+e f", "names/n/caf%E9", "names/n/two%0Alines"]

    assert (site.ends["names"].state, len(site.ends["names"].outputs.skipped)) == ("completed", 2)
    assert [file.key for file in site.ends["names"].outputs.files] == bucket.keys("names") == keys


def test_the_default_tree_and_its_inputs_are_private_and_a_named_workdir_is_not(site):
    def modes(top, *paths):
        return [f"{stat.S_IMODE(Path(top, path).stat().st_mode):o}" for path in paths]

    assert modes(site.ends["modes"].workdir, "../..", "..", ".", "d", "d/plain", "tool") == [
        "755", "700", "700", "700", "600", "700",
    ]  # fmt: skip
    assert modes(site.ends["named"].workdir, "..", ".", "d", "d/plain", "tool") == [
        "755", "755", "755", "644", "755",
    ]  # fmt: skip
    assert modes(site.ends["below"].workdir, "..", ".", "d/plain") == ["700", "755", "644"]


def test_no_credential_is_logged_or_announced(site, bucket):
    said = site.worker.log + json.dumps(site.events.all)

    assert bucket.server.secret_key not in said
    assert bucket.server.access_key not in said


async def test_followers_take_one_shell_between_them_and_no_login(site, servers):
    """`wc` stands in for a file system that hangs.

    If it hangs for over 2 s, the reads are made once more as slow ones, of which only 32 may wait.
    """
    job_id = await site.submit(f"seq 100\n{GATE}")
    await until(lambda: _size(site, job_id), interval=0.2)
    sshd, home = servers.cluster("slurm").sshd, site.account.home
    logins = sshd.logins(site.account)
    # Only reads of this log hang, because packing the folders of earlier jobs runs `wc` too.
    hang = f'case $(readlink /proc/$$/fd/0) in */{job_id}.out) ;; *) exec $REAL "$@" ;; esac\n'
    hang += 'echo >>~/stuck; until [ -e ~/freed ]; do sleep 0.1; done; exec $REAL "$@"'

    with site.account.shim("wc", hang):
        followers = asyncio.gather(*(site.client.logs(job_id, offset=n) for n in range(30)))
        await until((home / "stuck").exists)
        other = await site.submit(hold=True)
        await site.events.reaches(other, "held")
        stuck = (home / "stuck").read_text()
        (home / "freed").touch()
        pieces = await followers
    new_logins = sshd.logins(site.account) - logins  # `open_gate` may log in too, so they are counted now.
    await site.client.cancel(other)
    await site.open_gate(job_id)
    await asyncio.gather(site.end(other), site.end(job_id))

    whole = "".join(f"{n}\n" for n in range(1, 101))
    assert [piece.text for piece in pieces] == [whole[n:] for n in range(30)]
    assert stuck.count("\n") <= 2 and new_logins == 0


async def _size(site, job_id):
    return (await site.client.logs(job_id)).size
