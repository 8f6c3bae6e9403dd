"""Values as sbatch reads them, for the options that are spelt as sbatch spells them.

Under the broker's own names, `--memory` and `--walltime`, a bare number is refused because schedulers differ.
"""

import re
from collections.abc import Sequence

from cyclopts import Token

from broker.cli.arguments.options import UsageError


def memory(_: object, tokens: Sequence[Token]) -> str:
    value = tokens[0].value.strip()
    return f"{value}M" if tokens[0].keyword == "--mem" and value.isdigit() else value


def walltime(_: object, tokens: Sequence[Token]) -> str:
    option, value = tokens[0].keyword, tokens[0].value.strip()
    if option == "-t" and re.fullmatch(r"\d+-(?!0)\d+(:\d+)?", value):
        raise UsageError(f"-t {value} could be a time limit or an array; write --time or --array")
    if option in ("--time", "-t") and (short := re.fullmatch(r"(\d+)(?::(\d+))?", value)):
        return f"{short[1]}m{short[2] or 0}s"
    return value
