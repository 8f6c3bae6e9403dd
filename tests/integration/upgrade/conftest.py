import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from sandbox.commands import CACHE

pytest.register_assert_rewrite("tests.integration.upgrade.deployment", "tests.integration.upgrade.leftovers")

RELEASE = "e84dcde"


@pytest.fixture(scope="session")
def release():
    """A folder with the released commit, taken from this repository's history."""
    folder = CACHE / f"release-{RELEASE}"
    if not folder.exists():
        archive = subprocess.run(["git", "archive", RELEASE], cwd=CACHE.parent, capture_output=True)
        assert not archive.returncode, f"these tests need a clone with its history: {archive.stderr.decode()}"
        CACHE.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=CACHE))
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=draft, check=True)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise
            shutil.rmtree(draft)  # Another test process was quicker.
    return folder
