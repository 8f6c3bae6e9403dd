"""Runs the tests of a file at the same time, because most of their time is spent waiting.

`pytestmark = pytest.mark.side_by_side("site")` applies to the file's async tests whose only fixture is
`site`, which must outlive a test. The first of them runs them all, and each then reports its own result
and what it printed.
"""

import asyncio
import functools
import inspect
import io
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from contextvars import ContextVar
from types import SimpleNamespace

_output = ContextVar("output")


def group(items):
    groups = defaultdict(list)
    for item in items:
        if not (marker := item.get_closest_marker("side_by_side")):
            continue
        (fixture,) = marker.args
        parameters = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        variant = parameters.pop(fixture, None)
        fixtures = inspect.signature(item.obj).parameters.keys() - parameters.keys()
        skipped = item.get_closest_marker("skip") or item.get_closest_marker("skipif")
        if fixtures == {fixture} and inspect.iscoroutinefunction(item.obj) and not skipped:
            groups[item.path, fixture, variant].append((item, parameters))
    for (_, fixture, _), members in groups.items():
        _join(fixture, members)


def _join(fixture, members):
    tests = [functools.partial(item.obj, **parameters) for item, parameters in members]
    tasks, outputs = [], [io.StringIO() for _ in tests]

    async def run(position, value):
        _output.set(outputs[position])
        await tests[position](**{fixture: value})

    async def run_all(value):
        # pytest would give everything that is printed to the first test, and hide it if that one passes.
        shared = sys.stdout
        by_task = SimpleNamespace(write=lambda text: _output.get(shared).write(text), flush=shared.flush)
        with redirect_stdout(by_task):
            tasks.extend(asyncio.create_task(run(position, value)) for position in range(len(tests)))
            await asyncio.wait(tasks)

    def reporting(position):
        @functools.wraps(tests[position].func)
        async def report(**arguments):
            if not tasks:
                await run_all(arguments[fixture])
            print(outputs[position].getvalue(), end="")
            await tasks[position]

        return report

    for position, (item, _) in enumerate(members):
        item.obj = reporting(position)
