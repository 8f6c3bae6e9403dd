"""Reading the local files that a command names."""

import base64
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from broker.cli.arguments.options import UsageError
from broker.staging.files import printable

STDIN = Path("-")
# Base64 adds a third to this, which still leaves room for the rest of a request.
MAX_INPUT_BYTES = 8 * 1024**2
MAX_INPUT_FILES = 10_000


def read_text(path: Path, limit: int) -> str:
    data = _read(path, limit)
    if len(data) > limit:
        raise UsageError(f"{path}: it is over the limit of {limit // 1024**2} MiB")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None


def inputs(paths: Iterable[Path]) -> Iterator[dict[str, object]]:
    """Yield the files as inline inputs. A file or folder keeps its own name, but not its parents'."""
    bytes_left = MAX_INPUT_BYTES
    files = (file for path in paths for file in _files(path, Path(os.path.abspath(path)).name))
    try:
        for count, (path, name) in enumerate(files, start=1):
            if printable(name) != name:
                raise UsageError(
                    f"{printable(str(path))}: a request cannot carry a name with a control character or "
                    "a byte that is not UTF-8; rename it, or pack it with tar"
                )
            data = b"" if path.is_dir() else _read(path, bytes_left)
            bytes_left -= len(data)
            if bytes_left < 0 or count > MAX_INPUT_FILES:
                raise UsageError(
                    f"{path}: --input carries at most {MAX_INPUT_BYTES // 1024**2} MiB and "
                    f"{MAX_INPUT_FILES:,} files in all; put more in a store, and use --fetch"
                )
            if path.is_dir():
                yield {"path": f"{name}/", "empty_folder": True}
                continue
            executable = bool(path.stat().st_mode & stat.S_IXUSR)
            yield {"path": name, "base64": base64.b64encode(data).decode(), "executable": executable}
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}") from None


def _files(path: Path, name: str) -> Iterator[tuple[Path, str]]:
    """Yield each file and each empty folder, with its path in the working directory."""
    children = sorted(path.iterdir()) if path.is_dir() else []
    if not children:
        yield path, name
    for child in children:
        # A link could bring in files that the user never meant to send, and a pipe would never end.
        if child.is_symlink() or not (child.is_file() or child.is_dir()):
            raise UsageError(f"{child}: a folder given to --input may hold only plain files and folders")
        yield from _files(child, f"{name}/{child.name}")


def _read(path: Path, limit: int) -> bytes:
    """Read up to one byte more than the limit, so that the caller can tell that the file is too large."""
    if path == STDIN:
        return sys.stdin.buffer.read(limit + 1)
    try:
        with path.open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
