"""Unix users. Under root, each login gets its own system user. Otherwise all logins are the current user."""

import fcntl
import os
import pwd
import shutil
from pathlib import Path

from sandbox import commands
from sandbox.commands import SandboxError

PREFIX = "hpcsandbox"
# There are only 900 ordinary ids for system users. The tests would use them up, and packages need them too.
_OWN_IDS = [f"--key=SYS_{id}_{end}" for id in ("UID", "GID") for end in ("MIN=61200", "MAX=63399")]


def current() -> str:
    return pwd.getpwuid(os.geteuid()).pw_name


def dedicated(suffix: str = "") -> str:
    """The user to run something unprivileged as, created if need be."""
    if os.geteuid() != 0:
        return current()
    name = PREFIX + suffix
    with Path(commands.program("useradd")).open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Any file that all sandboxes share can serve as the lock.
        try:
            pwd.getpwnam(name)
        except KeyError:
            # No password matches "*", yet sshd does not take it for a locked account.
            options = "--system --no-create-home --home-dir / --shell /bin/sh --password *"
            commands.run("useradd", *options.split(), *_OWN_IDS, "--comment", "hpc-broker sandbox", name)
    return name


def give(path: Path, user: str) -> None:
    if os.geteuid() == 0:
        shutil.chown(path, user, pwd.getpwnam(user).pw_gid)


def require_reachable(directory: Path, user: str) -> None:
    if commands.run("test", "-x", directory, user=user, check=False).returncode:
        raise SandboxError(
            f"user {user} cannot enter {directory}: put the sandbox where every parent folder "
            "is open to others, as Sandbox.temporary() does"
        )
