"""Reading keys from the terminal as they are pressed."""

import asyncio
import codecs
import os
import re
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_KEY = re.compile(r"\x1b\[[0-9;]*[A-Za-z~]|\x1bO[A-Z]|.", re.DOTALL)
_NAMES = {
    "[A": "up", "[B": "down", "[C": "right", "[D": "left", "[5~": "page-up", "[6~": "page-down",
    "[H": "home", "[1~": "home", "[F": "end", "[4~": "end",
}  # fmt: skip
_CONTROLS = {
    "\x1b": "escape",
    "\n": "enter",
    "\r": "enter",
    "\t": "tab",
    "\x7f": "backspace",
    "\b": "backspace",
}


def parse(typed: str) -> list[str]:
    """Return each key as its character, or as a name such as `up`. Keys that have no use are left out."""
    keys = []
    for key in _KEY.findall(typed):
        if len(key) > 1:
            # A terminal in application mode sends ESC O where others send ESC [.
            keys.append(_NAMES.get("[" + key[2:], ""))
        else:
            keys.append(key if key.isprintable() else _CONTROLS.get(key, ""))
    return [key for key in keys if key]


@contextmanager
def listening(on_key: Callable[[str], None], on_hangup: Callable[[], None]) -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    terminal, loop = sys.stdin.fileno(), asyncio.get_running_loop()
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")

    def read() -> None:
        if not (typed := os.read(terminal, 1024)):
            on_hangup()
        for key in parse(decoder.decode(typed)):
            on_key(key)

    before = termios.tcgetattr(terminal)
    tty.setcbreak(terminal)
    loop.add_reader(terminal, read)
    try:
        yield
    finally:
        loop.remove_reader(terminal)
        termios.tcsetattr(terminal, termios.TCSADRAIN, before)
