"""Run benchmarks with the workers of earlier commits and with today's, in turns and on the same servers.

A machine's speed drifts, so figures from different runs cannot show whether a change has cost time.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.catalogue import BENCHMARKS, SLURM
from sandbox import Sandbox
from tests.support import Worker, revisions

TODAY = "today"


def take_turns(measure, programs, rounds):
    """Return each figure's rounds by program. The order rotates, so that no program always goes first."""
    figures, names = defaultdict(lambda: defaultdict(list)), list(programs)
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            Worker.default_program = programs[name]
            for label, values in measure().items():
                figures[label][name] += values
    return figures


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("names", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--with", dest="revisions", action="append", required=True, metavar="COMMIT")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--fraction", type=float, default=1, help="of the full size of `pool-large`")
    parser.add_argument("--peers", type=Path, help="as for `python -m benchmarks`")
    options = parser.parse_args()
    try:
        folders = {revision: revisions.unpack(revision) for revision in options.revisions}
    except LookupError as error:
        parser.error(str(error))
    folders[TODAY] = Path(__file__).resolve().parents[1]
    programs = {name: revisions.program(folder) for name, folder in folders.items()}
    one_round = argparse.Namespace(**vars(options) | {"rounds": 1})
    with Sandbox.temporary({"slurm": SLURM}) as box:
        box.start("rabbitmq", "slurm")
        for name in options.names:
            measure, unit = BENCHMARKS[name]
            print(f"{name} ({unit})", flush=True)
            figures = take_turns(lambda m=measure: uvloop.run(m(box, one_round)), programs, options.rounds)
            for label, by_program in figures.items():
                print(f"  {label}")
                for program in programs:
                    rounds = by_program[program]
                    shown = json.dumps([round(value, 2) for value in rounds])
                    print(f"    {program:12} {median(rounds):10.2f}   {shown}", flush=True)


if __name__ == "__main__":
    main()
