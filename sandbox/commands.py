"""Finding and running the programs that set a server up."""

import contextlib
import os
import pwd
import shutil
import subprocess
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
# Where scripts/setup puts what does not come from apt.
CACHE = Path(__file__).resolve().parent.parent / ".cache"


class SandboxError(Exception):
    """A server could not be set up, started or controlled."""


def program(name: str | Path, env: Mapping[str, str] | None = None) -> str:
    found = shutil.which(name, path=environment(env)["PATH"])
    if found is None:
        raise SandboxError(f"{name} is not installed: run ./scripts/setup")
    return str(found)


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """Build a fresh environment, because the caller's SLURM_CONF or PGHOST may point at a real service."""
    return {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8", **(extra or {})}


def run(
    *argv: str | Path,
    env: Mapping[str, str] | None = None,
    user: str | None = None,
    stdin: str | None = None,
    cwd: Path = Path("/"),
    check: bool = True,
    timeout: float = 120,
) -> subprocess.CompletedProcess[str]:
    other = pwd.getpwnam(user) if user and os.geteuid() == 0 else None
    result = subprocess.run(
        [program(argv[0], env), *argv[1:]],
        env=environment(env),
        cwd=cwd,
        input=stdin or "",
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
        check=False,
        umask=0o022,
        user=other.pw_uid if other else None,
        group=other.pw_gid if other else None,
        extra_groups=[] if other else None,
    )
    if check and result.returncode:
        command = " ".join(map(str, argv))
        raise SandboxError(f"{command} exited {result.returncode}:\n{result.stdout}{result.stderr}")
    return result


def together(*steps: Callable[[], object], abort: Callable[[], object] | None = None) -> None:
    """Run steps in parallel. On a failure or Ctrl-C, call `abort` to end the rest, and wait for them."""
    with ThreadPoolExecutor(max(len(steps), 1)) as pool:
        try:
            for done in as_completed([pool.submit(step) for step in steps]):
                done.result()
        except BaseException:
            if abort:
                with contextlib.suppress(SandboxError):
                    abort()
            raise
