"""`completion`."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

import cyclopts

from broker.cli import parser


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes commands and options in your shell."""
    # Every new shell asks for the script, and generating it imports every command, so it is cached.
    cache = _cache_file(shell)
    stamp = f"\n# {_installation()}\n"
    try:
        script = cache.read_text("utf-8")
    except (OSError, UnicodeDecodeError):
        script = ""
    if not script.endswith(stamp):  # The stamp comes last, so a file that is half written does not have it.
        script = parser.build().generate_completion(shell=shell) + stamp
        with suppress(OSError):  # A read-only home only costs time.
            cache.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            cache.write_text(script, "utf-8")
    sys.stdout.write(script)


def _cache_file(shell: str) -> Path:
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(folder, "hpc-broker", f"completion.{shell}")


def _installation() -> str:
    """Return a digest that changes whenever the commands, their descriptions or cyclopts do."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(cyclopts.__version__.encode())
    for path in sorted([*package.glob("cli/**/*.py"), *package.glob("messages/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
