"""The jobs that a kept demo leaves behind, so that its dashboard has something of each kind to show."""

import json
from pathlib import Path

from sandbox import demo_tour

_TRAIN = """\
for epoch in $(seq 1 900); do
    echo "epoch $epoch of 900: loss 0.$((900000 / (epoch + 19) + 10000 + RANDOM % 900))"
    sleep 2
done
"""
_ANNEAL = """\
sleep $((5 + RANDOM % 20))
if ((HPC_ARRAY_INDEX % 17 == 5)); then echo "it diverged at $HPC_ARRAY_INDEX K" >&2; exit 2; fi
echo "it settled at $HPC_ARRAY_INDEX K"
"""
_MESH = """\
sleep 3
if [ ! -e tried ]; then touch tried; echo "no licence is free" >&2; exit 75; fi
echo "the mesh is ready"
"""
_SAMPLES = ("alder", "birch", "cedar")


def _job(project: str, cluster: str, script: str, cpus: int = 1, **fields: object) -> dict[str, object]:
    resources = {"cpus_per_task": cpus, "walltime": "1h"}
    return {
        "cluster": cluster,
        "script": script,
        "labels": {"project": project},
        "resources": resources,
        **fields,
    }


def _step(cluster: str, seconds: int, *parents: str) -> dict[str, object]:
    script = f'echo "$HPC_JOB_ID begins"\nsleep {seconds}\necho "$HPC_JOB_ID is done"\n'
    return _job("genomes", cluster, script, after=[{"job_id": parent} for parent in parents])


_JOBS = {
    **{f"render-{n:02}": _job("film", "sge", f"sleep {20 + 7 * n % 50}; (({n} % 9))") for n in range(1, 41)},
    "anneal": _job("alloys", "slurm", _ANNEAL, array={"start": 1, "end": 96, "max_running": 4}),
    "thumbnails": _job(
        "film", "slurm", "sleep 8", pool="small", array={"start": 1, "end": 400}, resources={"walltime": "1m"}
    ),
    "mesh": _job("alloys", "slurm", _MESH, retry={"exit_codes": [75]}),
    "index": _step("slurm", 5),
    **{f"align-{name}": _step("slurm", 100 * n, "index") for n, name in enumerate(_SAMPLES, 1)},
    "merge": _step("sge", 60, *(f"align-{name}" for name in _SAMPLES)),
    "report": _step("sge", 10, "merge"),
    "evaluate": _job("vision", "slurm", "echo 97% right", hold=True),
    "train": _job("vision", "slurm", _TRAIN, cpus=4),
}


def submit_jobs(directory: Path) -> None:
    requests = ({"type": "submit", "job_id": job_id, "job": job} for job_id, job in _JOBS.items())
    (directory / "more.jsonl").write_text("".join(f"{json.dumps(request)}\n" for request in requests))
    demo_tour.heading(f"Submitting {len(_JOBS)} longer jobs, to watch in the dashboard")
    demo_tour.command(directory, "submit more.jsonl", shown=False)
