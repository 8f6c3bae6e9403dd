"""The top of a job's script, which is the only place where directives count."""

import re


def header_end(script: str, start: int = 0, *, comments: str = "", ascii_blanks: bool = False) -> int:
    """Where the first line from `start` begins that is neither blank nor a comment, or the script's length.

    A line that starts with one of the characters in `comments` is a comment too. With `ascii_blanks`, a
    character such as a no-break space is a command.
    """
    other = f"(?![{re.escape(comments)}])" if comments else ""
    pattern = re.compile(rf"^{other}[^\S\n]*+[^#\s]", re.MULTILINE | (re.ASCII if ascii_blanks else 0))
    command = pattern.search(script, start)
    return command.start() if command else len(script)
