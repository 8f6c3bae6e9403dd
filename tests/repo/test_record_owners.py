"""Only `jobs/` may change the records of jobs, tasks, attempts and allocations."""

import ast
from pathlib import Path

from broker.jobs.model import Allocation, Attempt, JobRecord, Task

PACKAGE = Path(__file__).parents[2] / "broker"
FIELDS = {name for record in (JobRecord, Task, Attempt, Allocation) for name in record.__struct_fields__}
# Variables with these names hold other objects, which have some fields of the same names.
OTHER_OBJECTS = {"self", "access", "found", "plan", "recovery", "reply", "request.array", "status"}
# This builds the records from rows, before anything else has seen them.
LOADER = PACKAGE / "database/jobs.py"


def assignments(source):
    """The targets of the assignments that change such a field, or an item of one."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            field = node.value if isinstance(node, ast.Subscript) else node
            is_field = isinstance(field, ast.Attribute) and field.attr in FIELDS
            if is_field and ast.unparse(field.value) not in OTHER_OBJECTS:
                yield ast.unparse(node)


def test_the_search_finds_every_form_of_assignment():
    source = "job.phase = 1\na, self._job.hold = 1, 2\nrun.seq += 1\njob.counts['a'] = 1\nself.seq = 1"
    assert set(assignments(source)) == {"job.phase", "self._job.hold", "run.seq", "job.counts['a']"}


def test_no_module_outside_jobs_assigns_a_field_of_a_record():
    sources = {
        path: path.read_text()
        for folder in ("api", "consumers", "database", "diagnostics", "services", "spool")
        for path in (PACKAGE / folder).rglob("*.py")
    }
    users = {
        path: source
        for path, source in sources.items()
        if path != LOADER and ("broker.jobs" in source or "services" in path.parts)
    }
    assert len(users) > 30
    assert [(path.name, target) for path, source in users.items() for target in assignments(source)] == []
