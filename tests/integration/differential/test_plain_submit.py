"""Each script runs under the plain command and through the broker, and must see and do the same.

With `--cluster-config` it runs on other clusters. It overwrites the login's profile, so it insists on a file
named `.hpc-broker-test-login` in that home.
"""

import asyncio
import base64
import io
import re
import shlex
import tarfile
import tomllib
from pathlib import Path, PurePosixPath
from signal import SIGQUIT
from typing import NamedTuple

import pytest

from tests.integration.differential import login
from tests.integration.differential.scripts import PBS, SCRIPTS
from tests.support import Rig, until

# Every remaining difference in what a script finds, with its reason. The manual has the same list.
DIFFERENCES = {
    "`$0` and `JOB_SCRIPT`": "The script is in the broker's spool, not the scheduler's.",
    "`HPC_JOB_ID`, `HPC_JOB_NAME`, `HPC_ATTEMPT`, `HPC_RESULT` and `HPC_ARRAY_INDEX`": (
        "The broker adds them."
    ),
    "`SHLVL`, `_` and `OLDPWD`": "Other shells lie between the login and the script.",
    "`SSH_TTY`, `TERM`, `LINES`, `COLUMNS` and where `module` prints": "The broker's login has no terminal.",
    "On Grid Engine, all the profile's functions are exported": "A second shell runs the script.",
    "On Grid Engine, the output files follow the profile's umask": "The wrapper opens them, after it.",
    "On Grid Engine, what the profile, a prolog or an epilog prints follows the script's standard error": (
        "It is copied from the scheduler's log in the spool. For an array it stays there."
    ),
    "On PBS and Torque, standard input is `/dev/null`, not an empty pipe": "The pipe is the login shell's.",
    "On PBS and Torque, standard output lacks what the profile, a prologue or an epilogue prints": (
        "It stays in the scheduler's log in the spool. Their errors follow the script's own."
    ),
    "On OpenPBS, the script does not ignore `SIGQUIT`": "A `signal` request must be able to reach it.",
}
ALLOWED = re.compile("|".join(re.findall(r"`([A-Z_]+)`", " ".join(DIFFERENCES))))
# These differ between any two submissions.
VOLATILE = re.compile(
    r"SSH_(CLIENT|CONNECTION|ORIGINAL_COMMAND)|SLURM_(TASK_PID|JOB_(START|END)_TIME|(JOB_)?NODELIST|TOPOLOGY_ADDR)"
    r"|SLURMD_NODENAME|HOST(NAME)?|PBS_(JOBCOOKIE|TASKNUM|MOMPORT)|SLURM_(ARRAY_)?JOB_?ID|REMOTEHOST"
    r"|SLURM_JOB_SLUID"
)
LOGIN_TALK = re.compile(r"(?m)^(Welcome\. Your quota|Warning: no access to tty|Thus no job control).*\n")


class Dialect(NamedTuple):
    command: str
    options: str
    array: str
    index: str
    submit_dir: str
    # Prints the exit code of the job $id once it has ended.
    exit_code: str


_PBS_OPTIONS = "#PBS -N sample\n#PBS -o out.txt\n#PBS -e err.txt"
DIALECTS = {
    "slurm": Dialect(
        "sbatch --parsable",
        "#SBATCH -J sample -o out.txt -e err.txt",
        "#SBATCH --array=1-2 -o /dev/null -e /dev/null",
        "SLURM_ARRAY_TASK_ID",
        "SLURM_SUBMIT_DIR",
        '[ -z "$(squeue -h -j $id)" ] && '
        'scontrol show job $id | sed -n "s/.* ExitCode=\\([0-9]*\\):.*/\\1/p"',
    ),
    "sge": Dialect(
        "qsub -terse",
        "#$ -N sample -cwd -o out.txt -e err.txt",
        "#$ -t 1-2",
        "SGE_TASK_ID",
        "SGE_O_WORKDIR",
        '! qstat -j $id >/dev/null && qacct -j $id | awk "/^exit_status/ { print \\$2 }"',
    ),
    "pbs": Dialect(
        "qsub",
        _PBS_OPTIONS,
        "#PBS -J 1-2 -o /dev/null -e /dev/null",
        "PBS_ARRAY_INDEX",
        "PBS_O_WORKDIR",
        'qstat -xf "$id" | grep -q "job_state = F" && qstat -xf "$id" | sed -n "s/ *Exit_status = //p"',
    ),
    "torque": Dialect(
        "qsub",
        _PBS_OPTIONS,
        "#PBS -t 1-2 -o /dev/null -e /dev/null",
        "PBS_ARRAYID",
        "PBS_O_WORKDIR",
        '! qstat -ft "$id" | grep -q "job_state = [^C]" && qstat -ft "$id" | sed -n "s/ *exit_status = //p"',
    ),
}
# In the words that sh and csh share.
PROBE = """\
cd "${submit_dir}"
env -0 >environment{task}
cat /proc/self/limits >limits{task}
grep -E '^(Umask|SigIgn|SigBlk)' /proc/self/status >status{task}
readlink /proc/self/cwd /proc/self/fd/0 >directory_and_input{task}
ls /proc/self/fd >descriptors{task}"""


def text_for(scheduler, script):
    dialect, first = DIALECTS[scheduler], script.text.partition("\n")[0]
    options = [dialect.options, *[dialect.array] * bool(script.tasks)]
    interpreter = next((name for name in ("python3", "tcsh", "zsh", "/sh") if name in first), "bash")
    if scheduler == "sge" and "#$ -S" not in script.text:
        path = (
            "/usr/bin/python3 -V"
            if interpreter == "python3"
            else PurePosixPath("/bin", interpreter.strip("/"))
        )
        options.append(f"#$ -S {path}")
    probe = PROBE + "\ndeclare -F >functions{task}" * (interpreter == "bash")
    if scheduler in ("slurm", "sge"):
        probe = probe.partition("\n")[2]  # they start in the directory of submission
    text = script.text.replace("{options}", "\n".join(options)).replace("{probe}", probe)
    text = text.replace("{array}", dialect.array.partition(" -o")[0])
    text = text.replace("{task}", ".${index}" * bool(script.tasks))
    return text.replace("{index}", dialect.index).replace("{submit_dir}", dialect.submit_dir)


class Result(NamedTuple):
    exit_code: int
    files: dict


def without_what_pbs_adds(name, text):
    if name.startswith("directory_and_input"):
        return re.sub(r"pipe:\[\d+\]", "/dev/null", text)
    if name.startswith("descriptors"):
        return re.sub(r"(?m)^([5-9]|\d\d+)\n", "", text)  # the node's daemon leaks those of other jobs
    if name.startswith("status"):
        return re.sub(r"(?<=SigIgn:\t)\w+", lambda mask: f"{int(mask[0], 16) & ~(1 << SIGQUIT - 1):x}", text)
    return text if name == "err.txt" else LOGIN_TALK.sub("", text)


def comparable(name, data, workdir, native_id, scheduler):
    text = data.decode(errors="replace").replace(workdir, "WORKDIR")
    if scheduler in PBS:
        text = without_what_pbs_adds(name, text)
    if scheduler == "sge":
        # The scheduler picks whichever queue has room, and the queue's name is part of TMPDIR.
        text = re.sub(r"\b\w+\.q\b", "QUEUE", LOGIN_TALK.sub("", text))
    if name.startswith("functions"):
        return text.replace("declare -fx", "declare -f")
    if not name.startswith("environment"):
        return re.sub(r"(?m)^/\S+(?=: line \d)", "$0", text)  # a shell's complaints name the script
    # Environment Modules lists on standard output, not standard error, if the login had a terminal.
    text = text.replace("local _mlredir=1", "local _mlredir=0")
    number = re.match(r"\d+", native_id)[0]
    variables = dict(item.split("=", 1) for item in text.split("\0") if item)
    return {
        key: re.sub(rf"(?<![\d-])(?<!amd){number}(?=\.|\[|$)", "ID", value, count=1)
        if re.search("JOB_?ID|DIR|FILE|TMP|PATH", key) and "MODULES" not in key
        else value
        for key, value in variables.items()
        if not ALLOWED.fullmatch(key) and not VOLATILE.fullmatch(key)
    }


async def result(rig, workdir, native_id, exit_code):
    archive = base64.b64decode(await rig.sh(f"tar -C {shlex.quote(workdir)} -cf - . | base64"))
    number, scheduler = re.match(r"\d+", native_id)[0], rig.settings["clusters"]["site"]["scheduler"]
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        files = {
            re.sub(rf"(?<=[/oe]){number}(?=[-.[]|$)", "ID", name): (
                oct(entry.mode),
                comparable(name, tar.extractfile(entry).read(), workdir, native_id, scheduler),
            )
            for entry in tar
            if entry.isfile() and (name := entry.name.removeprefix("./"))
        }
    return Result(exit_code, files)


async def run_both_ways(rig, table, scripts):
    scheduler = table["scheduler"]
    dialect = DIALECTS[scheduler]
    root = f"{(await rig.sh('pwd')).strip()}/{rig.names.namespace}"
    texts = {name: text_for(scheduler, script) for name, script in scripts.items()}
    await login.write_files(
        rig,
        {
            f"{root}/{way}/{name}/{path}": content
            for name, text in texts.items()
            for way in ("plain", "broker")
            for path, content in {"job.sh": text, **dict.fromkeys(scripts[name].files, "")}.items()
        },
    )

    async def through_the_broker(name):
        workdir = f"{root}/broker/{name}"
        end = await rig.run(texts[name], 120, workdir=workdir, args=scripts[name].args)
        assert end.exit_code is not None, end
        if not scripts[name].tasks:
            await rig.sh(f"ls {shlex.join([end.stdout, end.stderr])}")  # the status names the real files
        return await result(rig, workdir, end.native_id, end.exit_code)

    async def by_hand(name):
        native_id = (await rig.sh(f"tail -n 1 {root}/plain/{name}.id")).strip()
        native_id = native_id.partition(".")[0] if scheduler == "sge" else native_id
        line = f"id={shlex.quote(native_id)}; {{ {dialect.exit_code}; }} 2>/dev/null || :"
        code = await until(lambda: rig.sh(line), f"the end of {name}", 120, 1)
        return await result(rig, f"{root}/plain/{name}", native_id, int(code.split()[0]))

    brokered = asyncio.gather(*map(through_the_broker, scripts))
    await login.type_at_a_terminal(
        table,
        [
            f"cd {root}/plain/{name}; {dialect.command} job.sh {shlex.join(script.args)} >../{name}.id"
            for name, script in scripts.items()
        ],
    )
    brokered = await brokered
    return {name: (await by_hand(name), theirs) for name, theirs in zip(scripts, brokered, strict=True)}


def own_clusters(config):
    path = config.getoption("--cluster-config")
    return tomllib.loads(path.read_text("utf-8-sig"))["clusters"] if path else {}


def pytest_generate_tests(metafunc):
    if "runs" in metafunc.fixturenames:
        sandbox = [f"{name}-{shell}" for name in ("slurm", "sge") for shell in ("bash", "tcsh", "zsh")]
        metafunc.parametrize(
            "runs", list(own_clusters(metafunc.config)) or sandbox, indirect=True, scope="module"
        )


@pytest.fixture(scope="module")
async def runs(request, servers):
    """The scheduler, the login's shell, and both results of each script that suits them."""
    if not (table := own_clusters(request.config).get(request.param)):
        name, shell = request.param.split("-")
        table = servers.table(name, servers.account(name, f"-d{shell[0]}", shell=shell))
    async with Rig(servers, {"site": table}, workers=0) as rig:
        if own_clusters(request.config):
            await rig.sh("ls .hpc-broker-test-login")
        await login.install(rig)
        shell = PurePosixPath((await rig.sh('echo "$SHELL"')).strip()).name
        await rig.start_worker()
        scripts = {
            name: script
            for name, script in SCRIPTS.items()
            if table["scheduler"] in script.only and (script.every_shell or shell == "bash")
        }
        yield table["scheduler"], shell, await run_both_ways(rig, table, scripts)


def differences(scheduler, plain, brokered):
    found = [f"exit code: {plain.exit_code} != {brokered.exit_code}"] * (
        plain.exit_code != brokered.exit_code
    )
    for name in sorted(plain.files.keys() | brokered.files.keys()):
        (mode, ours), (other_mode, theirs) = (
            side.files.get(name, (None, None)) for side in (plain, brokered)
        )
        own_umask = scheduler == "sge" and name in ("out.txt", "err.txt") and mode and other_mode
        if mode != other_mode and not own_umask:
            found.append(f"mode of {name}: {mode} != {other_mode}")
        elif isinstance(ours, dict):
            keys = (key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
            keys = (key for key in keys if key in ours or scheduler != "sge" or "BASH_FUNC_" not in key)
            found += [f"${key}: {ours.get(key)!r} != {theirs.get(key)!r}" for key in sorted(keys)]
        elif ours != theirs:
            found.append(f"{name}: {ours!r} != {theirs!r}")
    return found


def test_each_script_sees_and_does_the_same(runs):
    scheduler, _, results = runs
    found = {name: differences(scheduler, *pair) for name, pair in results.items()}
    if lines := [f"{name}: {line[:400]}" for name, lines in found.items() for line in lines]:
        pytest.fail("\n".join(["plain != brokered", *lines]), pytrace=False)


def test_each_script_does_what_it_was_written_for(runs):
    _, shell, results = runs
    for name, (_, brokered) in results.items():
        if shell == "bash":
            assert brokered.exit_code == SCRIPTS[name].exit_code, name
            assert SCRIPTS[name].prints in brokered.files.get("out.txt", ("", ""))[1], name
        assert len(brokered.files) > 2, name


def test_the_manual_lists_the_same_differences():
    manual = (Path(__file__).parents[3] / "docs/reference/scripts.md").read_text()
    assert [row for row in DIFFERENCES.items() if "| {} | {} |".format(*row) not in manual] == []
