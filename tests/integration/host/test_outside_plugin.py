"""The page "Add a scheduler" works when it is followed to the letter."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support import GATE

PAGE = Path(__file__).parents[3] / "docs/how-to/add-a-scheduler.md"


async def test_a_plugin_from_outside_the_package_runs_and_cancels_jobs(rig, servers, tmp_path):
    module, project, install, settings = re.findall(r"```\w+\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (tmp_path / "hpc_background.py").write_text(module)
    (tmp_path / "pyproject.toml").write_text(project)
    # It goes into a directory of its own, so that the environment of the tests stays as it is.
    options = ["--quiet", "--no-index", "--no-build-isolation", "--target", tmp_path / "installed"]
    subprocess.run([sys.executable, "-m", *install.split(), *options], cwd=tmp_path, check=True)
    table = tomllib.loads(settings)["clusters"]["toy"]
    site = await rig({"toy": servers.table("slurm") | table | {"host": "127.0.0.1"}}, workers=0)
    path = filter(None, [str(tmp_path / "installed"), os.environ.get("PYTHONPATH")])
    await site.start_worker(os.environ | {"PYTHONPATH": os.pathsep.join(path)})

    placed = await site.run("nice >&2; exit 3", cluster=None)
    job_id = await site.submit(GATE)
    await site.events.reaches(job_id, "running")
    await site.client.cancel(job_id)

    assert (placed.state, placed.exit_code, placed.cluster) == ("failed", 3, "toy")
    assert int(placed.stderr_tail) >= table["background"]["nice"]
    assert (await site.end(job_id)).state == "cancelled"
    assert not (await site.client.clusters())[0].listing_error
