"""Slurm's ways of printing numbers, times and resources. Whatever stands for "none" becomes None."""

import re
from datetime import UTC, datetime
from functools import lru_cache
from itertools import filterfalse

# These are set for each query. If the prelude set them, sbatch would carry them into the job.
FORMATS = "SLURM_TIME_FORMAT=%s SLURM_BITSTR_LEN=0"

_ABSENT = frozenset({"", "N/A", "n/a", "Unknown", "None", "NONE", "(null)", "None assigned"})
_DURATION = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+(?:\.\d+)?)", re.ASCII)
_AMOUNT = re.compile(r"(\d{1,20}(?:\.\d+)?)([KMGTP]?)", re.ASCII)


@lru_cache(maxsize=4096)
def text(field: str) -> str | None:
    """The cache lets the rows of a long queue share one copy of each name."""
    return None if field in _ABSENT else field


def number(field: str) -> int | None:
    return int(field) if field.isdecimal() else None


def are_numbers(*fields: str) -> bool:
    """Whether each field is a whole number, such as a time in seconds, or stands for "none"."""
    others = filterfalse(str.isdecimal, fields)
    return _ABSENT.issuperset(others)


@lru_cache(maxsize=4096)
def time(field: str) -> datetime | None:
    seconds = number(field)
    return datetime.fromtimestamp(seconds, UTC) if seconds and seconds < 2**33 else None


@lru_cache(maxsize=4096)
def seconds(field: str) -> float | None:
    match = _DURATION.fullmatch(field)
    if not match:
        return None
    days, hours, minutes, rest = (float(part or 0) for part in match.groups())
    return round(((days * 24 + hours) * 60 + minutes) * 60 + rest, 3)


@lru_cache(maxsize=4096)
def exit_status(field: str) -> tuple[int, int]:
    """The exit code and the signal. Before 23.02, squeue prints a wait status instead of CODE:SIGNAL.

    The field is empty where Slurm has no status. Raises ValueError for anything else.
    """
    code, colon, signal = (field or "0").partition(":")
    return (int(code), int(signal)) if colon else (int(code) >> 8 & 0xFF, int(code) & 0x7F)


@lru_cache(maxsize=4096)
def amount(field: str, base: int = 1024) -> int | None:
    match = _AMOUNT.fullmatch(field)
    return round(float(match[1]) * base ** " KMGTP".index(match[2] or " ")) if match else None


def resources(field: str) -> dict[str, str]:
    """A list of trackable resources: `cpu=2,mem=512M,gres/gpu=1`."""
    return {name: value for name, _, value in (item.partition("=") for item in field.split(","))}


@lru_cache(maxsize=4096)
def allocation(field: str) -> tuple[int | None, int | None, int | None]:
    """The CPUs, GPUs and bytes of memory in a list of trackable resources."""
    found = resources(field)
    typed = [amount(value) for name, value in found.items() if name.startswith("gres/gpu:")]
    gpus = amount(found.get("gres/gpu", "")) or total(*typed)
    return amount(found.get("cpu", "")), gpus, amount(found.get("mem", ""))


def total(*parts: int | None) -> int | None:
    known = [part for part in parts if part is not None]
    return sum(known) if known else None
