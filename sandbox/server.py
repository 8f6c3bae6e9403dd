"""What every server shares: a directory, remembered settings, and a start that cleans up."""

import contextlib
import fcntl
import json
import os
import re
import secrets
import signal
import string
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from sandbox import keeper, ports
from sandbox.commands import SandboxError
from sandbox.daemons import Daemons

TEMPLATES = Path(__file__).parent / "templates"


def make_directory(path: Path) -> Path:
    """Make a folder that the sandbox's other users can enter, whatever the umask."""
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
    return path


def write(path: Path, text: str, mode: int = 0o644) -> Path:
    """Replace a file in one step, since a running server may be reading it."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    draft.touch(0o600)
    draft.write_text(text, encoding="utf-8")
    draft.chmod(mode)
    return draft.replace(path)


def render(template: str, **values: object) -> str:
    return string.Template((TEMPLATES / template).read_text()).substitute(values)


class Server(ABC):
    """`start()` starts whatever is not running; `stop()` keeps the state and the ports."""

    def __init__(self, directory: str | os.PathLike[str], **options: object) -> None:
        self.dir = Path(directory).resolve()
        # The path goes into configuration files, some of which have no way to quote.
        if not re.fullmatch(r"[\w/.+@-]+", str(self.dir)):
            raise SandboxError(f"{self.dir} may hold only letters, digits and / . _ + @ -")
        make_directory(self.dir)
        self.daemons = Daemons(self.dir)
        self._options = options

    @classmethod
    def attach(cls, directory: str | os.PathLike[str]) -> Self:
        """The server that was started in a directory, with the options it had."""
        return cls(directory, **json.loads(Path(directory, "options.json").read_text()))

    @property
    def pids(self) -> dict[str, int]:
        """The running daemons, by name."""
        return self.daemons.pids

    @property
    def all_pids(self) -> list[int]:
        """The daemons and all that descends from them, such as sessions and jobs."""
        return self.daemons.all_pids

    def detach(self) -> None:
        """Call before `start()` to let the server outlive this process."""
        self.daemons.detach()

    def start(self) -> Self:
        with self._locked("start"):
            write(self.dir / "options.json", json.dumps(self._options))
            try:
                self._start()
            except BaseException:
                self.stop()
                raise
        return self

    def await_start(self) -> None:
        """Wait for a start that another process may have under way."""
        with self._locked("start"):
            pass

    def stop(self) -> None:
        self.daemons.stop()

    def kill(self) -> None:
        """End it as a power cut would, with no chance to save anything."""
        for pid in self.all_pids:
            keeper.send(pid, signal.SIGKILL)
        self.stop()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    @abstractmethod
    def _start(self) -> None: ...

    def _port(self, name: str) -> int:
        return int(self._remembered(f"{name}.port", ports.reserve))

    def _secret(self, name: str) -> str:
        return self._remembered(f"{name}.secret", lambda: secrets.token_hex(16))

    def _remembered(self, name: str, make: Callable[[], object]) -> str:
        with self._locked("settings"):
            if not (path := self.dir / name).exists():
                write(path, str(make()), 0o600)
            return path.read_text()

    def _once(self, name: str, step: Callable[[], object]) -> None:
        if not (done := self.dir / f"{name}.done").exists():
            step()
            done.touch()

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        with (self.dir / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
