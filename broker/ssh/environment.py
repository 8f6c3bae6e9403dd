"""Giving a new shell the environment of a person who has logged in, and learning about that login."""

import posixpath
import secrets
import time
from shlex import quote

from msgspec import Struct

from broker.ssh.login import SshError
from broker.ssh.shell import Shell, remote_code, start_command


class SetupError(SshError):
    """SSH works, but the cluster's `setup` line failed or the login node lacks something."""


class ProfileError(SshError):
    """The login's own shell ended, or did not answer, before it had read its profile."""


class LoginInfo(Struct, frozen=True):
    """What a new shell reports about the user, the clock and the environment on the login node."""

    user: str
    home: str
    clock_offset: float
    has_bash: bool = False
    variables: dict[str, str] = {}

    def __repr__(self) -> str:
        return f"LoginInfo({self.user!r})"  # The variables are left out, because they may hold secrets.

    def now(self) -> float:
        """Return the present time by the cluster's clock."""
        return time.time() + self.clock_offset

    def absolute(self, path: str) -> str:
        inside = path[1:].lstrip("/") if path == "~" or path.startswith("~/") else path
        return posixpath.join(self.home, inside).rstrip("/") or "/"


# The shell is interactive because most profiles load modules only then. It starts as sshd would start it.
_LOG_IN = '[ -z "${BASH-}" ] || exec -l "$SHELL" -i; exec "$SHELL" -l'
# This function replaces `exec`, and does nothing in the login shell itself. Scripts that the profile calls
# inherit the function, but there it runs the real `exec`.
_WITHOUT_EXEC = (
    'export hb_shell=$$; exec() { [ "$BASHPID" = "$hb_shell" ] || builtin exec "$@"; }; export -f exec'
)


async def read_profile(shell: Shell, time_limit: float, *, guarded: bool) -> str:
    """Start the login's own shell, let it read its profile, and then replace it with ours again.

    The command that starts our shell is typed into the login's shell, so it also works if the profile runs
    `exec zsh` or `exec newgrp`. It fails if the profile asks a question or becomes some other program. For
    bash, `guarded` covers those cases: the profile gets no input, and its `exec` does nothing.

    Returns the home directory as it was before the profile ran.
    """
    word = secrets.token_hex(8)
    # An interactive shell may echo what is typed, so the word is printed in two halves.
    restart = f"unset HISTFILE savehist; {start_command(f'printf %s%s {word[:8]} {word[8:]}')}"
    log_in, typed = _LOG_IN, f" {restart}\n"
    if guarded:
        # The shell waits for an empty line, so that the word cannot come before anyone listens for it.
        command = quote(f"unset -f exec; unset hb_shell; exec <&3 3<&-; read -r _; {restart}")
        start = f'{_WITHOUT_EXEC}; builtin exec -l "$SHELL" -i -c {command} 3<&0 </dev/null'
        log_in, typed = f"case $SHELL in */bash) {start} ;; esac; exit", "\n"
    answer = await shell.configure('say home; printf %s "$HOME"', time_limit, then=log_in)
    try:
        await shell.converse(typed, word, time_limit)
    except SshError as error:
        raise ProfileError(str(error)) from None
    return answer.of("home")[0].text


async def prepare(
    shell: Shell, setup: str | None, prelude: str, time_limit: float, home: str | None
) -> LoginInfo:
    """Run the cluster's `setup` and the executor's prelude. `home` is what `read_profile` returned."""
    script = (
        f"hb_setup={quote(setup or '')} hb_prelude={quote(prelude)}\n{remote_code('ssh/scripts/prepare.sh')}"
    )
    answer = await shell.configure(script, time_limit)
    if not answer.of("login"):
        raise SetupError("the cluster's `setup` line did not return")
    (before,), (info,) = answer.of("home"), answer.of("login")
    status, now, shell_name, *user = info.fields
    if status != "0":
        raise SetupError(f"the cluster's `setup` line failed: {answer.of('setup')[0].text.strip()[-500:]}")
    if answer.of("lacking"):
        raise SetupError("the login node has no `timeout` command; put GNU coreutils on the PATH in `setup`")
    items = (item.partition("=") for item in answer.of("variables")[0].text.split("\0") if item)
    variables = {name: value for name, _, value in items}
    # dash would drop exported functions, and variables with names such as `a.b`.
    plain = variables and all(name.isascii() and name.isidentifier() for name in variables)
    shell.needs_bash = not (plain and answer.of("any-shell"))
    shell.sh_is_bash = bool(answer.of("sh-is-bash"))
    return LoginInfo(
        user=" ".join(user),
        # A profile that changes HOME must not move the spool, since shells without it would look elsewhere.
        home=home if home and info.text == before.text else info.text,
        clock_offset=int(now) - time.time(),
        has_bash=shell_name == "bash",
        variables=variables,
    )
