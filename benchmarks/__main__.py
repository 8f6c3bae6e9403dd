"""Run benchmarks on private servers, and print each figure's median and rounds."""

import argparse
import json
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.catalogue import BENCHMARKS, SLURM
from sandbox import Sandbox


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
