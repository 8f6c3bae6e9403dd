"""Earlier commits of this repository, whose workers can run beside today's."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from sandbox.commands import CACHE

_MAIN = """
import sys
sys.path.insert(0, {folder!r})
import broker.cli
assert broker.cli.__file__.startswith({folder!r})
broker.cli.main()
"""


def _git(*words):
    return subprocess.run(["git", *words], cwd=CACHE.parent, capture_output=True, check=True).stdout


def unpack(revision):
    """Return a folder with the revision's files. Raises LookupError if the history lacks it."""
    try:
        commit = _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    except subprocess.CalledProcessError:
        raise LookupError(f"this copy has no commit {revision}; try `git fetch --unshallow`") from None
    folder = CACHE / f"commit-{commit[:12]}"
    if not folder.exists():
        CACHE.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=CACHE))
        subprocess.run(["tar", "-x"], input=_git("archive", commit), cwd=draft, check=True)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise
            shutil.rmtree(draft)  # Another test process was quicker.
    return folder


def program(folder):
    """Return the command that runs the `hpc-broker` in this folder, with today's libraries."""
    return sys.executable, "-c", _MAIN.format(folder=str(folder))
