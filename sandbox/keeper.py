"""The keeper: a small supervisor that runs one daemon, and owns every process that descends from it.

Jobs detach themselves and scrub their environment, so neither a process group nor a marker finds
them all. As a subreaper the keeper inherits each orphan instead, which makes "what we started"
exactly its descendants. It lives as long as any of them does.

It ends them on SIGTERM or, unless detached, when stdin closes: that is, when the process that
wanted the server is gone, however it died. This file runs alone and imports nothing of ours.
"""

import contextlib
import ctypes
import json
import os
import pwd
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def parent_of(pid: int) -> int | None:
    """The parent of a live process; None for one that is gone or a zombie."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    fields = stat.rpartition(b")")[2].split()
    # A dead first thread shows as a zombie while the others still hold the ports.
    if not fields or (fields[0] == b"Z" and int(fields[17]) <= 1):
        return None
    return int(fields[1])


def descendants(*roots: int) -> list[int]:
    children: dict[int | None, list[int]] = {}
    for entry in Path("/proc").iterdir():
        if entry.name.isdigit():
            children.setdefault(parent_of(int(entry.name)), []).append(int(entry.name))
    found = list(roots)
    for pid in found:
        found.extend(children.pop(pid, []))
    return found[len(roots) :]


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def end(pid: int, number: int, grace: float) -> None:
    """Send a signal to one process, and kill it if it has not exited after `grace` seconds."""
    parent = parent_of(pid)
    if parent is None:
        return
    send(pid, number)
    for member in (pid, *descendants(pid)):
        send(member, signal.SIGCONT)  # A test may have paused it.
    deadline = time.monotonic() + grace
    while parent_of(pid) == parent:
        if time.monotonic() > deadline:
            send(pid, signal.SIGKILL)
        time.sleep(0.02)


def _reap() -> bool:
    """Collect dead children, and say whether any child is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _watch_owner() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def main(records: Path, name: str, spec_json: str) -> None:
    spec = json.loads(spec_json)
    if os.fork():
        os._exit(0)
    if ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit("the kernel refused PR_SET_CHILD_SUBREAPER")
    user = pwd.getpwnam(spec["user"]) if spec["user"] else None
    with Path(spec["log"]).open("ab") as log:
        daemon = subprocess.Popen(
            spec["argv"],
            env=os.environ | spec["env"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            umask=0o022,
            user=user.pw_uid if user else None,
            group=user.pw_gid if user else None,
            extra_groups=[] if user else None,
        )
        awaited = {signal.SIGCHLD, signal.SIGTERM}
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        record = records / f"{name}.{os.getpid()}"
        record.write_text(str(daemon.pid))
        # The caller reads our output to its end, so closing it tells the caller that the daemon is launched.
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if not spec["detached"]:
        threading.Thread(target=_watch_owner, daemon=True).start()

    while _reap() and signal.sigwait(awaited) != signal.SIGTERM:
        pass
    if parent_of(daemon.pid) == os.getpid():
        end(daemon.pid, spec["stop_signal"], spec["grace"])
    while _reap():
        for pid in descendants(os.getpid()):
            send(pid, signal.SIGKILL)
        time.sleep(0.01)
    record.unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
