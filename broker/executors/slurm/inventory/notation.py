"""Slurm's notations for lists of nodes and of generic resources, in listings and in requests alike."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice, product

from broker.executors.slurm import values

# More than any cluster has, and few enough that a request cannot exhaust memory.
MAX_HOSTS = 200_000

_ITEM = re.compile(r"(?:[^,\s\[]|\[[^\[\]]*+\])+")
_RANGES = re.compile(r"\[([\d,-]+)\]", re.ASCII)
_RANGE = re.compile(r"(\d{1,12})(?:-(\d{1,12}))?")
_MAX_DIMENSIONS = 6
_MAX_NAME = 255


def pairs(line: str) -> dict[str, str]:
    """A line of `scontrol -o`."""
    return {name: value for name, has, value in (word.partition("=") for word in line.split()) if has}


def hosts(text: str, most: int = MAX_HOSTS) -> list[str]:
    """`n[01-03,7],gpu1`, written out."""
    return list(islice((name for item in _ITEM.findall(text) for name in _expand(item, most)), most))


@lru_cache(maxsize=2)
def host_set(text: str) -> frozenset[str]:
    """Return the host names in lower case. They are cached, since each partition is checked with them."""
    return frozenset(hosts(text.lower()))


def _expand(item: str, most: int) -> Iterator[str]:
    pieces = _RANGES.split(item)  # Plain text alternates with the insides of brackets.
    if len(pieces) > 2 * _MAX_DIMENSIONS + 1 or sum(map(len, pieces[::2])) > _MAX_NAME:
        return iter([item])
    choices = [
        list(islice(_numbers(piece), most)) or [f"[{piece[:_MAX_NAME]}]"] if place % 2 else [piece]
        for place, piece in enumerate(pieces)
    ]
    return map("".join, product(*choices))


def _numbers(ranges: str) -> Iterator[str]:
    """Unlike array indexes, these keep their leading zeros and may run backwards."""
    for first, last in _RANGE.findall(ranges):
        low, high = sorted((int(first), int(last or first)))
        yield from (str(number).zfill(len(first)) for number in range(low, high + 1))


@lru_cache(maxsize=4096)
def generic_resources(text: str) -> Mapping[str, int]:
    """`gpu:a100:2(S:0-1),mps:200` as counts. One with a type counts under `gpu:a100` and under `gpu`."""
    found: Counter[str] = Counter()
    for item in re.sub(r"\([^()]*\)", "", text).split(","):
        name, *rest = [word for word in re.sub(r"^gres[:/]", "", item).split(":") if word != "no_consume"]
        amount = values.amount(rest[-1].upper()) if rest else None
        kind = next(iter(rest if amount is None else rest[:-1]), None)
        if values.text(name) and name.lower() != "none":
            for key in (name, f"{name}:{kind.lower()}") if kind else (name,):
                found[key] += 1 if amount is None else amount
    return dict(found)
