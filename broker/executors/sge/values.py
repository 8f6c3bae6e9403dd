"""Times, sizes and lists as the Grid Engines print them. What cannot be read is None."""

import re
from contextlib import suppress
from datetime import UTC, datetime

# This goes before each query, because times are printed in the client's zone without naming it, and long
# queue names get cut.
PLAIN = "TZ=UTC0 LC_ALL=C SGE_LONG_QNAMES=255"

_NUMBER = re.compile(r"\d{1,20}(?:\.\d+)?", re.ASCII)
_INTEGER = re.compile(r"\d{1,18}", re.ASCII)
_SIZE = re.compile(rf"({_NUMBER.pattern}) ?([kmgtKMGT]?)B?", re.ASCII)
_CLOCK = re.compile(r"(\d{0,9}):(\d{0,9}):(\d{0,9})", re.ASCII)
_CTIME = re.compile(r"\w{3} (\w{3}) +(\d+) (\S+) (\d{4})", re.ASCII)
_AMERICAN = re.compile(r"(\d\d)/(\d\d)/(\d{4}) (\S+)", re.ASCII)
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


def number(text: str | None) -> float | None:
    """The leading number, as in `0.011s`."""
    return float(match[0]) if text and (match := _NUMBER.match(text)) else None


def integer(text: str | None) -> int | None:
    """The leading integer, as in `137 (Killed)` and `100 : assumedly after job`."""
    return int(match[0]) if text and (match := _INTEGER.match(text)) else None


def size(text: str | None) -> int | None:
    """Bytes. Capitals count in 1024s, and small letters in 1000s."""
    if not text or not (match := _SIZE.fullmatch(text)):
        return None
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return round(float(match[1]) * int((1024 if match[2].isupper() else 1000) ** power))


def seconds(text: str | None) -> int | None:
    if text and (match := _CLOCK.fullmatch(text)):
        return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True))
    return integer(text)


def moment(text: str | None) -> datetime | None:
    if not text:
        return None
    if (match := _CTIME.fullmatch(text)) and match[1] in _MONTHS:
        text = f"{match[4]}-{_MONTHS.index(match[1]) + 1:02}-{int(match[2]):02} {match[3]}"
    elif match := _AMERICAN.fullmatch(text):
        text = f"{match[3]}-{match[1]}-{match[2]} {match[4]}"
    with suppress(ValueError):
        read = datetime.fromisoformat(text)
        # Some versions print the epoch for a job that never started.
        if read.year > 1970:
            return read if read.tzinfo else read.replace(tzinfo=UTC)
    return None


def requests(text: str) -> dict[str, str]:
    """A resource list. A bare name asks for a boolean."""
    items = (item.partition("=") for item in re.split(r"[,\s]+", text) if item)
    return {name: value if equals else "true" for name, equals, value in items}


def request_list(asked: dict[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in asked.items())
