"""Only a scheduler's own folder knows about it, so that another can be added with no edit elsewhere."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "broker"
PLUGINS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"][
    "hpc_broker.executors"
]
NAMES = re.compile(
    r"(?<![a-z])(?:slurm|pbs|torque|sge|grid_?engine|sbatch|squeue|sacct|scancel|scontrol|qsub|qstat|qdel)"
    r"(?![a-z])|executors[./]host\b",
    re.IGNORECASE,
)
# The released messages have a section for each of four schedulers, and the client must know them.
WIRE = {f"messages/{name}.py" for name in ("job", "slurm", "pbs", "torque", "sge")}


def code_of(file):
    """The file without what only a person reads: comments, docstrings, descriptions and help."""
    if file.suffix == ".sh":
        return re.sub(r"(?m)^\s*#.*", "", file.read_text())
    tree = ast.parse(file.read_text())
    for node in ast.walk(tree):
        match node:
            case (
                ast.Expr(ast.Constant() as text)
                | ast.Call(ast.Name("doc"), [ast.Constant() as text])
                | ast.keyword("help", ast.Constant() as text)
            ):
                text.value = ""
    return ast.unparse(tree)


def test_no_code_outside_a_schedulers_folder_names_it():
    own = [PACKAGE / "executors" / name for name in (*PLUGINS, "pbs_family")]
    shared = [
        file
        for file in (*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.sh"))
        if not any(map(file.is_relative_to, own)) and str(file.relative_to(PACKAGE)) not in WIRE
    ]
    named = {str(file): found for file in shared if (found := NAMES.findall(code_of(file)))}

    assert len(shared) > 100
    assert named == {}


def test_a_client_reads_the_settings_without_loading_any_scheduler():
    program = """
import sys
from broker import Client, config
config.parse({"clusters": {"a": {"scheduler": "not-installed-here", "host": "h", "its_own": {"x": 1}}}})
print([name for name in sys.modules if name.startswith("broker.executors")])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT) == "[]\n"
