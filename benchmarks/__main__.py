"""Run benchmarks on private servers, and print each figure's median and rounds."""

import argparse
import json
from pathlib import Path
from statistics import median

import uvloop

from benchmarks import burst, dashboard, http, interfaces, latency, lives, load, placement, pools, usage
from sandbox import Sandbox

BENCHMARKS = {
    "burst": (burst.slurm, "jobs a second"),
    "burst-apart": (burst.apart, "jobs a second"),
    "burst-sge": (burst.gridengine, "jobs a second"),
    "distant": (burst.distant, "jobs a second"),
    "short-jobs": (lives.measure, "jobs a second"),
    "one-job": (latency.one_job, "ms"),
    "job-end": (latency.job_end, "s"),
    "intake": (load.intake, "requests a second"),
    "http": (http.measure, "jobs a second"),
    "interfaces": (interfaces.measure, "ms"),
    "wait-many": (interfaces.wait_many, "ms"),
    "dashboard": (dashboard.measure, "ms"),
    "usage": (usage.measure, "ms"),
    "cancel": (latency.cancel, "s"),
    "live-jobs": (load.live_jobs, "as named"),
    "whole-lives": (load.whole_lives, "as named"),
    "idle": (load.idle, "% of a core"),
    "pools": (pools.rates, "jobs a second"),
    "pool-slots": (pools.slots, "as named"),
    "pool-large": (pools.large, "as named"),
    "placement": (placement.measure, "s"),
}
# With no accounting the scheduler is at its fastest, which is the hardest case for a ratio.
# MessageTimeout is put back to Slurm's default, which the sandbox halves. With both cores busy, a node can
# exceed the shorter one, and then reports its job 15 s late.
SLURM = {"accounting": False, "min_job_age": 2, "extra_conf": "MessageTimeout=10"}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fraction", type=float, default=1, help="of the full size of `pool-large`")
    parser.add_argument(
        "--peers", type=Path, help="a virtual environment with benchmarks/peers/requirements.txt"
    )
    options = parser.parse_args()
    with Sandbox.temporary({"slurm": SLURM}) as box:
        box.start("rabbitmq", "slurm")
        for name in options.names:
            measure, unit = BENCHMARKS[name]
            print(f"{name} ({unit})", flush=True)
            for label, rounds in uvloop.run(measure(box, options)).items():
                print(
                    f"  {label:40} {median(rounds):10.2f}   {json.dumps([round(x, 2) for x in rounds])}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
