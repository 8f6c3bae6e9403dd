from pathlib import Path

import pytest

from broker.jobs.phases import ALLOCATION_STEPS, JOB_STEPS, Phase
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


def phase_diagram(steps):
    """Nearly every phase can lead to an end, so there too the ends are listed and not drawn."""
    ends = (Phase.CLOSING, Phase.DONE)
    lines = ["stateDiagram-v2", f"    [*] --> {next(iter(steps))}"]
    for phase in (phase for phase in steps if phase not in ends):
        ways = [other for other in Phase if other in steps[phase]]
        lines.append(f"    {phase}: {phase}<br>can go to {', '.join(way for way in ways if way in ends)}")
        lines += [f"    {phase} --> {way}" for way in ways if way not in ends]
    lines += [f"    {end} --> {way}" for end in ends for way in steps[end]]
    return "```mermaid\n" + "\n".join(lines) + "\n```"


@pytest.mark.parametrize(
    "drawn",
    [diagram(), phase_diagram(JOB_STEPS), phase_diagram(ALLOCATION_STEPS)],
    ids=["states", "phases of a job", "phases of an allocation"],
)
def test_the_diagram_is_the_transition_table(drawn):
    assert drawn in PAGE.read_text(), f"put this in {PAGE.name}:\n{drawn}"
