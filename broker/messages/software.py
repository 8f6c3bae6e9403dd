"""The container that a job runs in."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from broker.messages.fields import Line, Strict, doc

# The request's schema has these patterns too. A name that could also be a path, such as `a.sif`, is a path.
IMAGE_NAME = (
    r"^\s*((docker|oras|library)://)?[A-Za-z0-9][A-Za-z0-9_./@+-]*(:[A-Za-z0-9][A-Za-z0-9_./@+-]*)*\s*$"
)
IMAGE_PATH = r"^\s*(/|~/|\.\.?/)|^[^:]*\.(sif|SIF|simg|sqsh|tar)\s*$"
MOUNT = r'^([^,:"\\]+)(?::(/[^,:"\\]*))?(?::(ro|rw))?$'
# Runtimes read these signs as separators in their options, and have no common way to escape them.
SEPARATORS = re.compile(r'[,:"\\\x00-\x1f]')


class Mount(Struct, frozen=True):
    source: str
    target: str | None  # None stands for the same path as outside.
    read_only: bool


def parse_mount(text: str) -> Mount:
    if not (match := re.fullmatch(MOUNT, text)):
        raise ValueError(
            f"`mounts` takes SOURCE[:/TARGET][:ro], with no comma, double quote or backslash, not {text!r}"
        )
    return Mount(match[1], match[2], match[3] == "ro")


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
        self.image = self.image.strip()
        if not re.search(IMAGE_PATH, self.image):
            if not re.fullmatch(IMAGE_NAME, self.image):
                raise ValueError(
                    "`image` must be a path, or a name in docker://, oras:// or library://, "
                    f"not {self.image!r}"
                )
            self.image = self.image if self.remote else f"docker://{self.image}"
        for mount in self.mounts:
            parse_mount(mount)

    @property
    def remote(self) -> bool:
        """Whether the image must be pulled from a registry."""
        return self.image.startswith(("docker://", "oras://", "library://"))
