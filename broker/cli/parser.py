"""Builds the argument parser from the table of commands, with the options that every command takes."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import App, Group, Parameter, UnknownCommandError, validators

from broker import config
from broker.cli.arguments import options
from broker.cli.commands import SECTIONS

_GROUPS = {title: Group.create_ordered(title) for title in SECTIONS}
_SHARED = Group.create_ordered("Options of every command")


def build(words: Sequence[str] = ()) -> App:
    """Return the parser for a command line that consists of these words. Run it with `.meta(words)`."""
    named = {command.name for commands in SECTIONS.values() for command in commands if command.name in words}
    app = App(
        name="hpc-broker",
        help="Run jobs from RabbitMQ on Slurm, PBS, Torque and Grid Engine clusters, exactly once.",
        # Only the commands' docstrings need the Markdown libraries, which are slow to load.
        help_format="markdown" if named else "plaintext",
        version=_version,
        default_parameter=Parameter(negative=(), json_list=False, json_dict=False),
        result_action="return_value",
        print_error=False,
        exit_on_error=False,
        suppress_keyboard_interrupt=False,
    )
    # cyclopts goes through all commands many times, so if the first word names one, it gets only that.
    only = words[0] if words and words[0] in named else None
    for title, commands in SECTIONS.items():
        for position, (name, path, summary) in enumerate(commands):
            if only not in (None, name):
                continue
            # A summary would replace the docstring in the command's own help.
            shown = None if name in named else summary
            app.command(f"broker.cli.{path}", name=name, help=shown, group=_GROUPS[title], sort_key=position)

    @app.meta.default
    def launch(
        *tokens: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)],
        file: Annotated[Path | None, Parameter(name="--config", group=_SHARED)] = None,
        tenant: Annotated[str | None, Parameter(env_var="HPC_BROKER_TENANT", group=_SHARED)] = None,
        all_tenants: Annotated[bool, Parameter(group=_SHARED)] = False,
        url: Annotated[str | None, Parameter(env_var="HPC_BROKER_URL", group=_SHARED)] = None,
        token_file: Annotated[Path | None, Parameter(group=_SHARED)] = None,
        reply_timeout: Annotated[
            float, Parameter(group=_SHARED, metavar="SECONDS", validator=validators.Number(gt=0, lte=86400))
        ] = 30,
    ) -> object:
        """
        Parameters
        ----------
        file
            The settings. Default: the file that HPC_BROKER_CONFIG names, or ./broker.toml.
        tenant
            Whose jobs to work with. Default: the token's tenant, or `default`.
        all_tenants
            For operators: work with the jobs of every tenant.
        url
            Use the HTTP API at this URL instead of RabbitMQ, with the token in HPC_BROKER_TOKEN.
        token_file
            Take the token from this file instead.
        reply_timeout
            How long to wait for a worker's reply.
        """
        tenant = config.ALL_TENANTS if all_tenants else tenant
        options.shared.set(options.SharedOptions(file, tenant, reply_timeout, url, token_file))
        return _run(app, tokens)

    for flag in ("--help", "--version"):
        app[flag].group = app.meta[flag].group = _GROUPS["Help"]
    return app


def _run(app: App, tokens: tuple[str, ...]) -> object:
    try:
        return app(tokens)
    except UnknownCommandError:
        if tokens[0] in app:
            raise
        # cyclopts would import every command to make its own suggestion.
        guesses = difflib.get_close_matches(tokens[0].lower(), list(app), n=1)
        hint = f"did you mean `{guesses[0]}`?" if guesses else "`hpc-broker --help` lists them"
        raise options.UsageError(f"there is no command {tokens[0]!r}; {hint}") from None


def _version() -> str:
    from importlib import metadata

    return metadata.version("hpc-broker")
