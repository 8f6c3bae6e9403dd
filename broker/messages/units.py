"""Sizes and durations as people type them. Forms that schedulers read differently are refused."""

import math
import re
from datetime import UTC, datetime
from fractions import Fraction
from functools import lru_cache

_NUMBER = r"\d+(?:\.\d+)?"
_SIZE = re.compile(rf"({_NUMBER})\s*(?:([kmgtp])(?:i?b?)|b)", re.ASCII)
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", re.ASCII)
_DAYS = re.compile(r"(\d+)-([01]?\d|2[0-3])(?::([0-5]\d))?()", re.ASCII)  # Slurm's D-H and D-H:MM
_SPELT = re.compile(
    rf"(?:({_NUMBER})\s*d(?:ays?)?\s*)?(?:({_NUMBER})\s*h(?:(?:ou)?rs?)?\s*)?"
    rf"(?:({_NUMBER})\s*m(?:in(?:ute)?s?)?\s*)?(?:({_NUMBER})\s*s(?:ec(?:ond)?s?)?)?",
    re.ASCII,
)
_ISO = re.compile(rf"p(?:({_NUMBER})d)?(?:t(?:({_NUMBER})h)?(?:({_NUMBER})m)?(?:({_NUMBER})s)?)?", re.ASCII)
_ISO_WEEKS = re.compile(r"p(\d+)w", re.ASCII)
_PREFIXES = "kmgtp"


def _for_json_schema(*forms: re.Pattern[str]) -> dict[str, object]:
    """Return a schema for text in one of these forms, in any letter case, that is not zero."""

    def portable(part: re.Match[str]) -> str:
        if part[0].startswith("\\"):
            return {r"\d": "[0-9]", r"\s": r"[ \t-\r]"}.get(part[0], part[0])
        letters = part[0].strip("[]")
        return f"[{letters}{letters.upper()}]"

    either = re.sub(r"\\.|\[[a-z]+\]|[a-z]", portable, "|".join(form.pattern for form in forms))
    return {"pattern": rf"^\s*(?:{either})\s*$", "allOf": [{"pattern": "[1-9]"}]}


SIZE_SCHEMA = _for_json_schema(_SIZE)
DURATION_SCHEMA = _for_json_schema(_CLOCK, _DAYS, _SPELT, _ISO, _ISO_WEEKS)

MAX_SIZE = 1024**5
MAX_DURATION = 366 * 86400


@lru_cache(256)
def parse_size(text: str) -> int:
    """Return the size in bytes. Every prefix is a power of 1024, as schedulers count."""
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise ValueError(
            f"{text!r} needs a number and a unit, such as 8G (schedulers differ on a bare number)"
        )
    power = _PREFIXES.index(match[2]) + 1 if match[2] else 0
    size: int = math.ceil(Fraction(match[1]) * 1024**power)
    if not 0 < size <= MAX_SIZE:
        raise ValueError(f"{text!r} must be above zero and at most 1P")
    return size


def format_size(size: int) -> str:
    for power in range(len(_PREFIXES), 0, -1):
        if size % 1024**power == 0:
            return f"{size // 1024**power}{_PREFIXES[power - 1].upper()}"
    return f"{size}B"


def mebibytes(text: str) -> int:
    return -(-parse_size(text) // 1024**2)


@lru_cache(256)
def parse_duration(text: str) -> int:
    """Return the duration in seconds."""
    clean = text.strip().lower()
    if weeks := _ISO_WEEKS.fullmatch(clean):
        clean = f"{int(weeks[1]) * 7}d"
    match = (
        _CLOCK.fullmatch(clean) or _DAYS.fullmatch(clean) or _ISO.fullmatch(clean) or _SPELT.fullmatch(clean)
    )
    if not match or not any(match.groups()):
        raise ValueError(
            f"{text!r} must be [D-]H:MM:SS, 1h30m or ISO 8601 (schedulers differ on a bare number and 10:00)"
        )
    parts = zip(match.groups(), (86400, 3600, 60, 1), strict=True)
    seconds = math.ceil(sum(Fraction(part) * unit for part, unit in parts if part))
    if not 0 < seconds <= MAX_DURATION:
        raise ValueError(f"{text!r} must be above zero and at most 366 days")
    return seconds


def format_duration(seconds: int) -> str:
    """Format as H:MM:SS with any number of hours, the only form that every scheduler reads alike."""
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def canonical_size(field: str, text: str | None) -> str | None:
    try:
        return None if text is None else format_size(parse_size(text))
    except ValueError as error:
        raise ValueError(f"`{field}`: {error}") from None


def canonical_time(field: str, moment: datetime | None) -> datetime | None:
    if moment and not 1970 < moment.year < 2200:
        raise ValueError(f"`{field}` must lie between 1971 and 2199")
    return moment and moment.astimezone(UTC)


def canonical_duration(field: str, text: str | None) -> str | None:
    try:
        return None if text is None else format_duration(parse_duration(text))
    except ValueError as error:
        raise ValueError(f"`{field}`: {error}") from None
