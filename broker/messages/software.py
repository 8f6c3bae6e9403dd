"""The container that a job runs in."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from broker.messages.fields import Line, Strict, doc

_REMOTE = re.compile(r"(?:docker|oras|library)://[A-Za-z0-9][\w./:@+-]*", re.ASCII)
_FILE_SUFFIXES = (".sif", ".simg", ".sqsh", ".tar")
# Runtimes read these signs as separators in their options, and have no common way to escape them.
SEPARATORS = re.compile(r'[,:"\\\x00-\x1f]')


class Mount(Struct, frozen=True):
    source: str
    target: str | None  # None stands for the same path as outside.
    read_only: bool


def parse_mount(text: str) -> Mount:
    source, *rest = text.split(":")
    mode = rest.pop() if rest and rest[-1] in ("ro", "rw") else "rw"
    if (
        not source
        or rest[1:]
        or (rest and not rest[0].startswith("/"))
        or SEPARATORS.search(text.replace(":", ""))
    ):
        raise ValueError(
            f"`mounts` takes SOURCE[:/TARGET][:ro], with no comma, double quote or backslash, not {text!r}"
        )
    return Mount(source, rest[0] if rest else None, mode == "ro")


class Container(Strict, kw_only=True):
    """An image to run the script in, with whichever runtime the cluster has."""

    image: Annotated[
        Line,
        doc(
            "An image in a registry, such as `docker://python:3.12`, or the path of one on the cluster, "
            "relative to the working directory."
        ),
    ]
    mounts: Annotated[
        list[Line],
        Meta(max_length=64),
        doc("Paths to make visible besides the working directory, each as `SOURCE[:/TARGET][:ro]`."),
    ] = []

    def __post_init__(self) -> None:
        image = self.image.strip()
        scheme, has_scheme, rest = image.partition("://")
        if has_scheme:
            image = f"{scheme.lower()}://{rest}"
        elif not image.startswith(("/", "~/", "./", "../")) and not image.lower().endswith(_FILE_SUFFIXES):
            image = f"docker://{image}"
        self.image = image
        if self.remote and not _REMOTE.fullmatch(image):
            raise ValueError(
                f"`image` must be a path, or a name in docker://, oras:// or library://, not {image!r}"
            )
        for mount in self.mounts:
            parse_mount(mount)

    @property
    def remote(self) -> bool:
        """Whether the image must be pulled from a registry."""
        return "://" in self.image
