"""Matching several globs during one walk of a directory tree.

Each listing over SFTP costs a round trip, so the walk should enter only folders in which something can match.
The globs are therefore matched one path component at a time, and each folder carries a `Progress`.
"""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import groupby

from broker.staging import files

# The patterns that can still match inside a folder. Each pair holds a pattern's index, and the index of the
# part of that pattern which the next name must match.
Progress = frozenset[tuple[int, int]]

_DEEP = "**"


def _has_wildcard(part: str) -> bool:
    return any(character in part for character in "*?[")


def _parts(glob: str) -> list[str]:
    parts = []
    for part in files.parts(glob):
        # `**.nc` is a common way to write `**/*.nc`.
        parts += [_DEEP, part[1:]] if part.startswith(_DEEP) and part != _DEEP else [part]
    return [part for part, same in groupby(parts) for part in ([part] if part == _DEEP else same)]


class Globs:
    """A list of globs. A glob's "number" is its index in that list.

    A glob that ends in `/`, or whose last part has no wildcard, matches everything in a folder of that name.
    Any other glob matches only files.
    """

    def __init__(self, globs: Sequence[str]) -> None:
        self._patterns: list[tuple[int, list[str]]] = []
        for number, glob in enumerate(globs):
            parts = _parts(glob)
            if not files.names_folder(glob):
                self._patterns.append((number, [*parts, "*"] if parts[-1] == _DEEP else parts))
            if files.names_folder(glob) or not _has_wildcard(parts[-1]):
                self._patterns.append((number, [*parts, _DEEP, "*"]))
        self.start = self._expand((pattern, 0) for pattern in range(len(self._patterns)))

    def names(self, progress: Progress) -> set[str] | None:
        """Return the only names that can match in a folder, or None if a wildcard requires a listing."""
        parts = {self._patterns[pattern][1][at] for pattern, at in progress}
        return None if any(map(_has_wildcard, parts)) else parts

    def matches(self, progress: Progress, name: str) -> set[int]:
        """Return the numbers of the globs that match a file of this name."""
        return {
            self._patterns[pattern][0]
            for pattern, at in self._matching(progress, name)
            if at + 1 == len(self._patterns[pattern][1])
        }

    def numbers(self, progress: Progress) -> set[int]:
        """Return the numbers of the globs that can match something in a folder."""
        return {self._patterns[pattern][0] for pattern, _ in progress}

    def whole(self, progress: Progress) -> Progress:
        """Keep only the patterns that match everything in the folder."""
        return self._expand(
            (pattern, at) for pattern, at in progress if self._patterns[pattern][1][at:] == [_DEEP, "*"]
        )

    def takes(self, path: str) -> bool:
        """Say whether any glob matches the file at this path, assuming that the path has no symbolic link."""
        *folders, name = files.parts(path)
        progress = self.start
        for folder in folders:
            progress = self.enter(progress, folder, link=False)
        return bool(self.matches(progress, name))

    def enter(self, progress: Progress, name: str, *, link: bool) -> Progress:
        """Return the progress inside the subfolder `name`, which is empty if nothing there can match.

        `**` does not follow symbolic links, so that a walk cannot go in circles.
        """
        inside = {
            (pattern, at + 1)
            for pattern, at in self._matching(progress, name)
            if at + 1 < len(self._patterns[pattern][1])
        }
        if not link:
            inside.update(
                (pattern, at) for pattern, at in progress if self._patterns[pattern][1][at] == _DEEP
            )
        return self._expand(inside)

    def _matching(self, progress: Progress, name: str) -> Iterable[tuple[int, int]]:
        for pattern, at in progress:
            part = self._patterns[pattern][1][at]
            if part != _DEEP and (name == part or fnmatchcase(name, part)):
                yield pattern, at

    def _expand(self, positions: Iterable[tuple[int, int]]) -> Progress:
        """Add the position after each `**`, because `**` can also match zero folders."""
        closed = set()
        for pattern, at in positions:
            closed.add((pattern, at))
            while self._patterns[pattern][1][at] == _DEEP:
                at += 1
                closed.add((pattern, at))
        return frozenset(closed)
