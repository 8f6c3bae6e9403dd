"""Slurm's notations for lists of nodes and of generic resources, in listings and in requests alike."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice

from broker.executors.slurm import values

# More than any cluster has, and few enough that a request cannot exhaust memory.
MAX_HOSTS = 200_000

_ITEM = re.compile(r"(?:[^,\s\[]|\[[^\]]*\])+")
_RANGES = re.compile(r"\[([\d,-]+)\]", re.ASCII)
_RANGE = re.compile(r"(\d{1,12})(?:-(\d{1,12}))?")
_MAX_DIMENSIONS = 6


def pairs(line: str) -> dict[str, str]:
    """A line of `scontrol -o`."""
    return {name: value for name, has, value in (word.partition("=") for word in line.split()) if has}


def hosts(text: str) -> list[str]:
    """`n[01-03,7],gpu1`, written out."""
    return list(islice((name for item in _ITEM.findall(text) for name in _expand(item)), MAX_HOSTS))


def _expand(item: str) -> Iterator[str]:
    group = _RANGES.search(item)
    if not group or item.count("[") > _MAX_DIMENSIONS:
        yield item
        return
    for first, last in _RANGE.findall(group[1]):
        ends = sorted((int(first), int(last or first)))
        for index in range(ends[0], ends[1] + 1):
            for rest in _expand(item[group.end() :]):
                yield f"{item[: group.start()]}{index:0{len(first)}}{rest}"
    if not _RANGE.search(group[1]):
        yield item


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
