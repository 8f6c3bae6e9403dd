"""Which Slurm a sandbox runs: the machine's own, or one that scripts/setup has unpacked."""

import functools
import os
import re
import shutil
from pathlib import Path

from sandbox import commands
from sandbox.commands import SandboxError

SYSTEM = "system"
VARIABLE = "SANDBOX_SLURM"
_OLDEST_DEFAULT = "24.11"


@functools.cache
def system_version() -> str:
    """Ask dpkg for a version such as "22.05". Without a slurm.conf, `sbatch --version` would query DNS."""
    package = commands.run("dpkg-query", "--show", "--showformat=${Version}", "slurmctld", check=False)
    if not (match := re.search(r"\d\d\.\d\d", package.stdout)):
        raise SandboxError("slurmctld is not installed: run ./scripts/setup")
    return match[0]


def choose(wanted: str | None = None) -> str:
    """SYSTEM, or the version to take from the cache. By default it is 24.11 or later, where there is one."""
    wanted = wanted or os.environ.get(VARIABLE)
    if not wanted:
        too_old = system_version() < _OLDEST_DEFAULT
        return _OLDEST_DEFAULT if too_old and _unpacked(_OLDEST_DEFAULT).is_dir() else SYSTEM
    return SYSTEM if wanted in (SYSTEM, system_version()) else wanted


def version(release: str) -> str:
    return system_version() if release == SYSTEM else release


def install(release: str, target: Path) -> None:
    """Copy an unpacked Slurm into a sandbox, whose users may be unable to enter the checkout."""
    if not _unpacked(release).is_dir():
        raise SandboxError(f"Slurm {release} is not unpacked: run {VARIABLE}={release} ./scripts/setup")
    shutil.rmtree(target, ignore_errors=True)  # An interrupted first start may have left a part.
    shutil.copytree(_unpacked(release), target, symlinks=True)
    # These programs need the loader of their own C library, and its path cannot be relative.
    loader = next(target.glob("lib/ld-linux-*"))
    commands.run("patchelf", "--set-interpreter", loader, *target.glob("bin/*"))


def _unpacked(release: str) -> Path:
    return commands.CACHE / f"slurm-{release}"
