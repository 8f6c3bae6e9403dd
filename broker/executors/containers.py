"""The commands with which each container runtime pulls an image, and runs a program in it."""

import hashlib
import posixpath
import re
from collections.abc import Callable, Sequence

from msgspec import Struct

from broker.config import Cluster, ContainerRuntime
from broker.messages.software import SEPARATORS, Container, parse_mount
from broker.messages.states import Code, Refusal

_SIF_RUNTIMES = ("apptainer", "singularity")
_SUFFIXES = {"apptainer": ".sif", "singularity": ".sif", "pyxis": ".sqsh", "podman": ".tar"}
# Pyxis needs none, because the image's own variables make enroot pass the GPUs through.
_GPU_OPTIONS = {"apptainer": ["--nv"], "singularity": ["--nv"], "podman": ["--device=nvidia.com/gpu=all"]}


class ContainerCommand(Struct, frozen=True):
    """A job's command is `start`, then `gpu_options` if it has GPUs, then `end`, and then the program."""

    start: list[str]
    gpu_options: Sequence[str]
    end: list[str]


def runtime_for(cluster: Cluster, container: Container) -> ContainerRuntime:
    """Raises a Refusal unless the cluster can run this image."""
    runtime = cluster.container
    if runtime is None:
        raise Refusal(Code.UNSUPPORTED, "`job.container`: the cluster's settings name no container runtime")
    image, formats = container.image.lower(), {*_SUFFIXES.values(), ".simg"} - {_SUFFIXES[runtime.runtime]}
    if runtime.runtime in _SIF_RUNTIMES:
        foreign = not container.remote and image.endswith(".sqsh")
    else:
        foreign = not image.startswith("docker://") if container.remote else image.endswith(tuple(formats))
    if foreign:
        raise Refusal(
            Code.UNSUPPORTED, f"`job.container.image`: {runtime.runtime} cannot run this kind of image"
        )
    return runtime


def pulled_name(runtime: ContainerRuntime, image: str) -> str:
    """The name of the file that a site keeps a pulled image in."""
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", image.rpartition("/")[2])[:60]
    return f"{readable}-{hashlib.sha256(image.encode()).hexdigest()[:24]}{_SUFFIXES[runtime.runtime]}"


def pull_commands(runtime: ContainerRuntime, image: str, file: str) -> list[list[str]]:
    """The commands that, one after another, save an image from a registry as this file."""
    options, name = runtime.pull_options, image.removeprefix("docker://")
    if runtime.runtime == "pyxis":
        # enroot wants a `#` between a registry's host and the image's name.
        name = re.sub(r"^(localhost|[^/]*[.:][^/]*)/", r"\1#", name)
        return [["enroot", "import", *options, "--output", file, f"docker://{name}"]]
    program = runtime.command or runtime.runtime
    if runtime.runtime == "podman":
        return [[program, "pull", *options, image], [program, "save", "--output", file, name]]
    # The runtime's own cache would be a second copy, in the login's home.
    return [[program, "pull", "--disable-cache", *options, file, image]]


def version_command(runtime: ContainerRuntime) -> list[str]:
    """The command that prints the version of the program that pulls images."""
    if runtime.runtime == "pyxis":
        return ["enroot", "version"]
    return [runtime.command or runtime.runtime, "--version"]


def run_command(
    cluster: Cluster, container: Container, workdir: str, folder: str, images: str, home: str
) -> ContainerCommand:
    """`folder` is the job's in the spool, and `images` is where the site keeps pulled images."""
    runtime = runtime_for(cluster, container)

    def locate(path: str) -> str:
        in_home = path == "~" or path.startswith("~/")
        return posixpath.normpath(home + path[1:] if in_home else posixpath.join(workdir, path))

    image = (
        f"{images}/{pulled_name(runtime, container.image)}" if container.remote else locate(container.image)
    )
    mounts = ",".join(_mounts([*runtime.mounts, *container.mounts], locate, [workdir, folder]))
    if runtime.runtime == "pyxis":
        start = [runtime.command or "srun", "--nodes=1", "--ntasks=1", "--overlap", "--export=ALL"]
        end = [f"--container-mounts={mounts}", f"--container-workdir={workdir}", f"--container-image={image}"]
    elif runtime.runtime == "podman":
        start = [runtime.command or "podman", "run", "--rm", "--interactive", "--env-host", "--entrypoint="]
        end = [*(f"--volume={mount}" for mount in mounts.split(",")), f"--workdir={workdir}"]
        end.append(f"docker-archive:{image}")
    else:
        start = [runtime.command or runtime.runtime, "--quiet", "exec"]
        image = f"docker-archive:{image}" if image.lower().endswith(".tar") else image
        end = ["--bind", mounts, "--pwd", workdir, image]
    gpu_options = (
        _GPU_OPTIONS.get(runtime.runtime, []) if runtime.gpu_options is None else runtime.gpu_options
    )
    return ContainerCommand([*start, *runtime.options], gpu_options, end)


def _mounts(asked: Sequence[str], locate: Callable[[str], str], own: Sequence[str]) -> list[str]:
    """Outer paths come first, so that none hides another. Of two for one target, the later wins."""
    by_target = {
        posixpath.normpath(mount.target or locate(mount.source)): (locate(mount.source), mount.read_only)
        for mount in map(parse_mount, asked)
    }
    by_target |= {posixpath.normpath(path): (path, False) for path in own}
    for source, _ in by_target.values():
        if SEPARATORS.search(source):
            raise Refusal(
                Code.UNSUPPORTED,
                f"`job.container`: {source!r} cannot be mounted, because it has a comma, colon, "
                "double quote or backslash",
            )
    return [
        f"{source}:{target}{':ro' * read_only}" for target, (source, read_only) in sorted(by_target.items())
    ]
