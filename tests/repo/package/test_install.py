"""What users install runs a job, far from the checkout."""

import asyncio
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support import Worker

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]


def run(*argv, cwd):
    done = subprocess.run(argv, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A copy of the sources as a git repository, and an environment with none of the test tools."""
    work = tmp_path_factory.mktemp("install")
    source = work / "source"
    shutil.copytree(ROOT / "broker", source / "broker", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm Sources"):
        run("git", *words.split(), cwd=source)
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=work)
    return work


def from_wheel(work):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", work / "dist", cwd=work / "source")
    (wheel,) = (work / "dist").iterdir()
    names = zipfile.ZipFile(wheel).namelist()
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert {name.split("/")[0] for name in names} == {"broker", f"hpc_broker-{version}.dist-info"}
    assert "broker/py.typed" in names
    dashboard = [file for file in (ROOT / "broker/web/dashboard").rglob("*") if file.is_file()]
    assert {file.relative_to(ROOT).as_posix() for file in dashboard} <= set(names)
    return wheel


def from_git(work):
    return f"git+{(work / 'source').as_uri()}"


@pytest.mark.timeout(600)  # On a busy machine, pip alone takes minutes.
@pytest.mark.parametrize("requirement", [from_wheel, pytest.param(from_git, marks=pytest.mark.extended)])
async def test_an_installed_copy_runs_a_job(work, rig, requirement):
    pip = (sys.executable, "-m", "pip", "--python", work / "env/bin/python")
    run(*pip, "uninstall", "-y", "hpc-broker", cwd=work)
    install = (*pip, "install", "--no-compile", "-c", ROOT / "requirements-dev.txt", requirement(work))
    await asyncio.to_thread(run, *install, cwd=work)
    where = run(work / "env/bin/python", "-c", "import broker; print(broker.__file__)", cwd=work)
    assert where.startswith(str(work / "env"))

    r = await rig(workers=0)
    program = [work / "env/bin/hpc-broker"]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    r.workers.append(Worker(r.config_file, r.dir / "worker.log", env, program))
    await r.worker.started()
    (work / "job.sh").write_text("echo installed")
    words = ("--config", r.config_file, "submit", "job.sh", "--follow")
    assert await asyncio.to_thread(run, *program, *words, cwd=work) == "installed\n"
