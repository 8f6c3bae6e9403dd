"""The table of commands, the options that all of them take, and how each way of failing is told."""

import difflib
import io
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, NoReturn

from cyclopts import App, CycloptsError, Group, Parameter, UnknownCommandError, validators

from broker import config
from broker.cli.arguments import options
from broker.cli.render import output
from broker.cli.user import clusters, control, jobs, logs, submit, top, usage, waiting
from broker.messages.states import Refusal


def _version() -> str:
    from importlib import metadata

    return metadata.version("hpc-broker")


app = App(
    name="hpc-broker",
    help="Run jobs from RabbitMQ on Slurm, PBS, Torque and Grid Engine clusters, exactly once.",
    version=_version,
    default_parameter=Parameter(negative=(), json_list=False, json_dict=False),
    result_action="return_value",
    print_error=False,
    exit_on_error=False,
    suppress_keyboard_interrupt=False,
)
_JOBS, _CONTROL, _CLUSTERS, _OPERATING, _HELP, _SHARED = (
    Group.create_ordered(title)
    for title in ("Jobs", "Control", "Clusters", "Operating", "Help", "Options of every command")
)

_COMMANDS: dict[Group, tuple[Callable[..., object], ...]] = {
    _JOBS: (submit.submit, waiting.wait, jobs.status, jobs.list_jobs, logs.logs, jobs.events, jobs.history),
    _CONTROL: (control.cancel, control.hold, control.release, control.signal, control.update),
    _CLUSTERS: (top.top, clusters.clusters, clusters.nodes, submit.explain, usage.usage),
}
for _group, _commands in _COMMANDS.items():
    for _position, _command in enumerate(_commands):
        app.command(_command, name=_command.__name__.removesuffix("_jobs"), group=_group, sort_key=_position)

# By import path, so that the others load no SQL or SSH library.
for _position, (_name, _path, _summary) in enumerate(
    (
        ("worker", "operate:worker", "Run a worker."),
        ("check", "check:check", "Try RabbitMQ, the store and each cluster, and say what to mend."),
        ("dead-letters", "dead_letters:app", "Look after requests that could not be read or routed."),
        ("store", "operate:store", "Look after the database."),
        ("give-up", "operate:give_up", "End the jobs of a site that will not come back."),
        ("permissions", "operate:permissions", "Print the RabbitMQ permissions that each user needs."),
    )
):
    app.command(
        f"broker.cli.operator.{_path}", name=_name, help=_summary, group=_OPERATING, sort_key=_position
    )


@app.command(group=_HELP)
def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a script that completes commands and options in your shell."""
    sys.stdout.write(app.generate_completion(shell=shell))


@app.meta.default
def _launch(
    *tokens: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)],
    file: Annotated[Path | None, Parameter(name="--config", group=_SHARED)] = None,
    tenant: Annotated[str, Parameter(env_var="HPC_BROKER_TENANT", group=_SHARED)] = config.DEFAULT_TENANT,
    reply_timeout: Annotated[
        float, Parameter(group=_SHARED, metavar="SECONDS", validator=validators.Number(gt=0, lte=86400))
    ] = 30,
) -> object:
    """
    Parameters
    ----------
    file
        The settings. Default: the file that `HPC_BROKER_CONFIG` names, or ./broker.toml.
    tenant
        Whose jobs to work with.
    reply_timeout
        How long to wait for a worker's reply.
    """
    options.chosen.set(options.Chosen(file, tenant, reply_timeout))
    try:
        return app(tokens)
    except UnknownCommandError:
        if tokens[0] in app:
            raise
        # cyclopts would import every command to word this.
        guesses = difflib.get_close_matches(tokens[0].lower(), list(app), n=1)
        hint = f"did you mean `{guesses[0]}`?" if guesses else "`hpc-broker --help` lists them"
        raise options.UsageError(f"there is no command {tokens[0]!r}; {hint}") from None


for _flag in ("--help", "--version"):
    app[_flag].group = app.meta[_flag].group = _HELP


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run()
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:
        # Or Python would complain as it flushes on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    sys.exit(status)


def _glued(words: list[str]) -> list[str]:
    """`--arg --help` is an argument for the script, but cyclopts would take it for its own."""
    rest = iter(words)
    return [
        f"--arg={value}" if word == "--arg" and (value := next(rest, None)) is not None else word
        for word in rest
    ]


def _run() -> int:
    try:
        return int(app.meta(_glued(sys.argv[1:])) or 0)
    except (CycloptsError, config.ConfigError, options.UsageError) as error:
        output.error(str(error))
        return options.MISTAKE
    except Refusal as refusal:
        output.error(refusal.message)
        return options.exit_status(refusal)
    except Exception as error:
        from broker.client import ClientError

        if not isinstance(error, ClientError):
            raise
        output.error(str(error))
        return os.EX_UNAVAILABLE
