from pathlib import Path

from broker.jobs.transitions import TRANSITIONS
from broker.messages.states import State

PAGE = Path(__file__).parents[3] / "docs/explanation/architecture.md"


def diagram():
    """Ways between unfinished states are arrows. Each state lists its ends, which would clutter as arrows."""
    lines = ["stateDiagram-v2", "    [*] --> accepted"]
    for state in (state for state in State if not state.final):
        ways = [other for other in State if other in TRANSITIONS[state]]
        lines.append(f"    {state}: {state}<br>can end {', '.join(way for way in ways if way.final)}")
        lines += [f"    {state} --> {way}" for way in ways if not way.final]
    return "```mermaid\n" + "\n".join(lines) + "\n```"


def test_the_diagram_is_the_transition_table():
    assert diagram() in PAGE.read_text(), f"put this in {PAGE.name}:\n{diagram()}"
