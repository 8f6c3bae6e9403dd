"""One job's timeline, its tasks, and the graph of its dependencies."""

import msgspec
import sqlalchemy as sa

from broker.api import queries
from broker.config import Config
from broker.database import dashboard, dependencies, endings
from broker.messages.dashboard import Edge, GetGraph, GetTasks, GetTimeline, Graph, Relative, Tasks, Timeline

_MOST_EVENTS = 500
TASKS_PER_PAGE = 1000
_GENERATIONS = 6
MOST_PER_GENERATION = 20
_MOST_EDGES = 400


def timeline(db: sa.Connection, _: Config, tenant: str, question: GetTimeline) -> Timeline:
    job, _task = queries.find(db, tenant, question.job_id)
    bodies = dashboard.timeline(db, job.pk, question.index, _MOST_EVENTS)
    return Timeline([msgspec.json.decode(body) for body in bodies])


def tasks(db: sa.Connection, _: Config, tenant: str, question: GetTasks) -> Tasks:
    job, _task = queries.find(db, tenant, question.job_id)
    found = dashboard.task_states(db, job.pk, question.start, question.state, TASKS_PER_PAGE + 1)
    return Tasks(found[:TASKS_PER_PAGE], found[-1][0] if len(found) > TASKS_PER_PAGE else None)


def graph(db: sa.Connection, _: Config, tenant: str, question: GetGraph) -> Graph:
    """The job's nearest ancestors and descendants."""
    queries.find(db, tenant, question.job_id)
    levels, edges, more = {question.job_id: 0}, dict[tuple[str, str], str](), False
    for step, read in ((-1, dependencies.to_parents), (1, dependencies.to_children)):
        generation = [question.job_id]
        for distance in range(1, _GENERATIONS + 2):
            found = read(db, tenant, generation, _MOST_EDGES)
            new = sorted({parent if step < 0 else child for parent, child, _ in found} - levels.keys())
            generation = new[:MOST_PER_GENERATION] if distance <= _GENERATIONS else []
            more |= len(generation) < len(new) or len(found) == _MOST_EDGES
            levels |= dict.fromkeys(generation, step * distance)
            edges |= {(parent, child): on for parent, child, on in found}
            if not generation:
                break
    edges = {pair: on for pair, on in edges.items() if levels.keys() >= set(pair)}
    _spread(levels, list(edges))
    states = endings.states(db, [(tenant, job_id) for job_id in levels])
    return Graph(
        [Relative(job_id, states.get((tenant, job_id)), level) for job_id, level in levels.items()],
        [Edge(parent, child, on) for (parent, child), on in edges.items()],
        more,
    )


def _spread(levels: dict[str, int], edges: list[tuple[str, str]]) -> None:
    """Move jobs outwards until each is after its parents. The rounds are counted, as there may be a cycle."""
    for _ in range(_GENERATIONS):
        for parent, child in edges:
            if levels[parent] >= levels[child] > 0:
                levels[child] = levels[parent] + 1
            elif levels[child] <= levels[parent] < 0:
                levels[parent] = levels[child] - 1
