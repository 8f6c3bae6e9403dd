"""Saving the pieces that `fetch` requests return as local files."""

import base64
import secrets
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from broker.client.errors import ClientError
from broker.messages.replies import FilePiece


class Download:
    """Each file is written under a temporary name, and gets its own only when it is complete."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._unfinished: Path | None = None
        self.saved: list[Path] = []

    def add(self, pieces: Iterable[FilePiece]) -> None:
        for piece in pieces:
            name = PurePosixPath(piece.path)
            if name.is_absolute() or ".." in name.parts or not name.parts:
                raise ClientError(f"the output {piece.path!r} would lie outside {self._directory}")
            target = self._directory / name
            if self._unfinished is None:
                target.parent.mkdir(parents=True, exist_ok=True)
                self._unfinished = target.with_name(f".hpc-broker-unfinished-{secrets.token_hex(8)}")
            with self._unfinished.open("ab") as file:
                file.write(base64.b64decode(piece.base64))
                complete = file.tell() == piece.size
            if complete:
                self._unfinished.replace(target)
                self._unfinished = None
                self.saved.append(target)

    def close(self) -> None:
        if self._unfinished:
            self._unfinished.unlink(missing_ok=True)
