"""The demo's jobs, and the commands that it runs on them as a user would."""

import shlex
import subprocess
import sys
from pathlib import Path

from rich.console import Console

from sandbox.commands import SandboxError

COMMAND = (sys.executable, "-m", "broker.cli")

_FILES = {
    "hello.sh": """\
#!/bin/bash
if [ -n "$SLURM_JOB_ID" ]; then scheduler=Slurm; else scheduler="Grid Engine"; fi
echo "Hello from $HPC_JOB_ID, which $scheduler knows as job ${SLURM_JOB_ID:-$JOB_ID}"
sleep 2
""",
    "fail.sh": '#!/bin/bash\necho "the mesh has a hole in it" >&2\nexit 3\n',
    "square.sh": '#!/bin/bash\necho "$HPC_ARRAY_INDEX squared is $((HPC_ARRAY_INDEX ** 2))"\n',
    "sort.sh": "#!/bin/bash\nsort -n numbers.txt >sorted.txt\n",
    "largest.sh": '#!/bin/bash\necho "The largest number is $(tail -n 1 sorted.txt)"\n',
    "numbers.txt": "7\n42\n19\n",
}
_SUBMITS = (
    "hello.sh --id hello-slurm --cluster slurm --cpus 2",
    "hello.sh --id hello-sge --cluster sge",
    "square.sh --id squares --array 1-3",
    "square.sh --id pooled --array 1-50 --cluster slurm --pool small",
    "fail.sh --id broken --cluster slurm",
    "sort.sh --id sort --cluster slurm --input numbers.txt --output results:sorted.txt",
    "largest.sh --id largest --cluster sge --after sort --fetch results:sort/sorted.txt",
)
_RESULTS = (
    "logs hello-slurm",
    "logs hello-sge",
    "logs squares --index 3",
    "logs pooled --index 50",
    "logs broken --stderr",
    "logs largest",
    "list",
    "clusters",
)

_console = Console(markup=False, highlight=False, soft_wrap=True)


def heading(words: str) -> None:
    _console.print(f"\n{words}", style="bold")


def command(directory: Path, line: str, *, shown: bool = True, status: int = 0) -> None:
    if shown:
        _console.print(f"$ hpc-broker {line}", style="cyan")
    done = subprocess.run(
        [*COMMAND, *shlex.split(line)],
        cwd=directory,
        stdout=None if shown else subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        check=False,
    )
    if done.returncode != status:
        raise SandboxError(f"`hpc-broker {line}` exited with {done.returncode}:\n{done.stderr}")


def run(directory: Path) -> None:
    """The directory holds the broker.toml of a running worker."""
    for name, text in _FILES.items():
        (directory / name).write_text(text)

    heading("Submitting jobs: 50 share a pool, one is meant to fail, and two are a pipeline across clusters")
    for line in _SUBMITS:
        command(directory, f"submit {line}")
    heading("Their events, as they come")
    _console.print("$ hpc-broker events --since 5m --no-tasks", style="cyan")
    with subprocess.Popen([*COMMAND, "events", "--since", "5m", "--no-tasks"], cwd=directory) as events:
        try:
            command(
                directory, "wait hello-slurm hello-sge squares pooled sort largest --timeout 3m", shown=False
            )
            command(directory, "wait broken --timeout 3m", shown=False, status=3)
        finally:
            events.terminate()
    heading("Their output")
    for line in _RESULTS:
        command(directory, line)
