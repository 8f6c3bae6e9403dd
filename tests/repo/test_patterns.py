"""Regular expressions that every supported Python reads alike."""

import re
from pathlib import Path


def test_no_pattern_repeats_a_group_possessively():
    """Debian 12's Python 3.11.2 matches `(?:…)*+` wrongly. `(?>(?:…)*)` means the same, and is safe."""
    sources = (Path(__file__).parents[2] / "broker").rglob("*.py")
    assert [file.name for file in sources if re.search(r"\)[*+?]\+", file.read_text())] == []
