"""The real services, rules and SQL, against clusters that do all they may at the worst moments.

MODEL_SEEDS=5000 runs more scenarios, and MODEL_SEEDS=17:18 only one. A failure shows the broker's log.
A scenario depends on its seed alone, so the broker must not act in the order of a set of strings or objects.
To extend the model, add what can happen to actions.py, and what must hold to promises.py.
"""

import asyncio
import hashlib
import os
import secrets
import subprocess
import sys
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from tests.model import clock
from tests.model.fakes import fakes
from tests.model.scenario import Scenario

SEEDS = os.environ.get("MODEL_SEEDS")
SITUATIONS = (
    *("completed", "failed", "cancelled", "rejected", "lost", "a second attempt", "an id is reused"),
    *("a retry", "a move", "a rerun", "a failed attempt is requeued"),
    *("two copies of a job", "two copies of an array", "an array in pieces"),
    *("a former holder is fenced", "a submission is repeated"),
)
POOL_SITUATIONS = (
    *("a start in a pool", "a start after taking back", "a runner wins the lock"),
    *("an allocation dies under a job", "a restore"),
)

# These tests only compute, so a busy machine slows them more than any others.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(0 if SEEDS else 900)]


def play(seed, log, **features):
    """Run one scenario, and return it."""
    log.clear()
    with pytest.MonkeyPatch.context() as patch:
        tokens = Random(0)
        patch.setattr(secrets, "token_hex", lambda size: tokens.randbytes(size).hex())
        try:
            with asyncio.Runner(loop_factory=lambda: clock.virtual_loop(patch)) as runner:
                runner.get_loop()
                scenario = Scenario(seed, **features)
                runner.run(scenario.run())
            assert not [entry for entry in log if entry["log_level"] == "error"]
        except Exception as error:
            print(*log, sep="\n")
            error.add_note(f"MODEL_SEEDS={seed}:{seed + 1} repeats it.")
            raise
    return scenario


def test_the_services_keep_their_promises_through_any_mix_of_faults(log, pytestconfig):
    """Without `--all`, it stops as soon as every situation has come up, but not before 25 scenarios."""
    reached, whole = Counter(), SEEDS or pytestconfig.getoption("--all")
    for seed in range(*map(int, (SEEDS or "70").split(":"))):
        if not whole and seed >= 25 and all(reached[situation] for situation in SITUATIONS):
            break
        reached += play(seed, log).reached
    print(reached)
    assert SEEDS or not [situation for situation in SITUATIONS if not reached[situation]]


def test_the_services_keep_their_promises_when_the_database_goes_back_in_time_too(log):
    reached = Counter()
    for seed in range(*map(int, (SEEDS or "10").split(":"))):
        reached += play(seed, log, restores=True).reached
    assert SEEDS or (reached["a restore"] and reached["events are lost"])


def test_the_services_keep_their_promises_for_jobs_in_pools(log):
    reached = Counter()
    for seed in range(*map(int, (SEEDS or "20").split(":"))):
        reached += play(seed, log, pools=True, restores=seed % 2 == 0).reached
    print(reached)
    assert SEEDS or not [situation for situation in POOL_SITUATIONS if not reached[situation]]


def print_digest(seed, earlier_seeds):
    """Play the scenarios in this process, and print a hash of the last one's log, events and random draws."""
    with fakes() as log:
        for one in (*earlier_seeds, seed):
            scenario = play(one, log, pools=True, restores=True)
        course = log, scenario.truth.changes, scenario.random.random()
    print(hashlib.sha256(repr(course).encode()).hexdigest())


@pytest.mark.extended
def test_a_scenario_depends_on_its_seed_alone():
    """Neither the hashes of strings, nor addresses in memory, nor an earlier scenario may change it."""
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", f"from tests.model import test_model as t; t.print_digest(16, {earlier})"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            stdout=subprocess.PIPE,
            text=True,
        )
        for hash_seed, earlier in (("1", []), ("2", [0]))
    ]
    first, second = (process.communicate()[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert first and first == second
