"""The long chaos run."""

import argparse
import asyncio
import io
import json
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from broker.worker.log_format import quieten_libraries
from tests.faults.chaos.run import run


def main():
    parser = argparse.ArgumentParser(
        prog="scripts/chaos",
        description="Run jobs while private workers, links and servers fail, and check the promises.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--jobs", type=int, default=5000, help="how many jobs")
    parser.add_argument("--faults", type=int, default=136, help="how many faults")
    parser.add_argument("--dependent", type=float, default=0.2, help="the share of jobs that have a parent")
    parser.add_argument("--pooled", type=float, default=0, help="the share of jobs that run in pools")
    parser.add_argument("--seed", type=int, default=1, help="fixes the jobs and the faults")
    parser.add_argument("--longest", type=float, default=25, help="the longest pause or freeze, in seconds")
    parser.add_argument("--gap", type=float, default=6, help="the least mean time between faults, in seconds")
    parser.add_argument(
        "--clustered", action="store_true", help="use three RabbitMQ nodes, and PostgreSQL with a standby"
    )
    parser.add_argument("--keep", type=Path, help="copy the workers' logs to this directory")
    options = vars(parser.parse_args())
    if not 0 < options["faults"] <= options["jobs"] * (1 - options["dependent"]):
        parser.error("--faults must be from 1 to the number of jobs that have no parent")
    quieten_libraries()
    say = partial(print, file=sys.stdout, flush=True)
    with redirect_stdout(io.StringIO()):  # a rig prints its workers' logs
        report = asyncio.run(run(fault_count=options.pop("faults"), say=say, **options))
    print(json.dumps(report.figures, indent=2), *report.breaches, sep="\n")
    print(f"{len(report.breaches)} promises broken" if report.breaches else "every promise kept")
    return bool(report.breaches)


sys.exit(main())
