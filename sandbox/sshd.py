"""An OpenSSH server whose logins have their homes inside the sandbox.

Each key has a forced command that sets up the account's home, environment and shell. That is what
lets one ordinary user stand in for several accounts.
"""

import hashlib
import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sandbox import commands, ports, users
from sandbox.account import Account
from sandbox.commands import SandboxError
from sandbox.server import TEMPLATES, Server, make_directory, render, write

MAIN = "main"
_SECOND_FACTOR = """UsePAM yes
KbdInteractiveAuthentication yes
AuthenticationMethods publickey,keyboard-interactive
"""
_SFTP_SERVER = "/usr/lib/openssh/sftp-server"


def _public_key(private: Path) -> str:
    if not private.exists():
        commands.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", private)
    return private.with_suffix(".pub").read_text().strip()


class Sshd(Server):
    """With `second_factor`, each login needs a `one_time_password` after its key. With
    `certificate_seconds`, a key gets in only with a certificate, and those last that long.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        *,
        extra_conf: str = "",
        second_factor: bool = False,
        certificate_seconds: int | None = None,
    ) -> None:
        super().__init__(
            directory,
            env=dict(env or {}),
            extra_conf=extra_conf,
            second_factor=second_factor,
            certificate_seconds=certificate_seconds,
        )
        self._second_factor, self._certificate_seconds = second_factor, certificate_seconds
        self._env = commands.environment(env)
        self._extra_conf = extra_conf
        self.host = ports.HOST
        self.port = self._port("ssh")
        self.known_hosts = self.dir / "known_hosts"
        self.user_ca = self.dir / "user_ca"
        self.log = self.daemons.log("sshd")
        # Links from each Unix user to the home of its first account.
        self.homes_by_user = make_directory(self.dir / "by-user")
        self.on_new_account: Callable[[Account], None] = lambda _: None

    @property
    def pid(self) -> int:
        return self.pids["sshd"]

    def account(self, name: str = MAIN, shell: str = "/bin/bash", noisy: bool = False) -> Account:
        """Return the named account, creating it if needed. A noisy one prints text before each command."""
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,20}", name):
            raise SandboxError(f"account name {name!r} must be 1 to 21 of a-z, 0-9, _ and -")
        user = users.dedicated("" if name == MAIN else name)
        folder = make_directory(self.dir / "accounts" / name)
        home = self.dir / "home" / name
        shell = commands.program(shell)
        env = self._env | {"HOME": str(home), "USER": user, "LOGNAME": user, "SHELL": shell}
        account = Account(name, user, folder / "key", home, make_directory(folder / "shims"), env)
        with self._locked("accounts"):
            self._write_login(account, noisy)
            self._once(f"accounts/{name}/created", lambda: self._create(account))
        return account

    def certified_key(self, account: Account, validity: str = "+1d") -> Path:
        """A new key that gets in only through the certificate beside it, KEY-cert.pub."""
        key = account.key.with_name(f"certified-{os.urandom(4).hex()}")
        _public_key(key)
        commands.run(*self._signing_command(account, key, validity))
        return key

    def login_settings(self, account: Account) -> dict[str, Any]:
        """The keys of a `[clusters.NAME]` table with which this account gets in."""
        settings: dict[str, Any] = {
            "host": self.host,
            "port": self.port,
            "user": account.user,
            "key": str(account.key),
            "known_hosts": str(self.known_hosts),
        }
        if self._certificate_seconds:
            validity = f"-1m:+{self._certificate_seconds}s"
            settings["before_login"] = self._signing_command(account, account.key, validity)
        if self._second_factor:
            settings["interactive"] = True
        return settings

    def one_time_password(self, account: Account) -> str:
        """The next code that the account's token would show."""
        # The demo's container imports this module with only the standard library at hand.
        from cryptography.hazmat.primitives.hashes import SHA1
        from cryptography.hazmat.primitives.twofactor.hotp import HOTP

        with self._locked("tokens"):
            counter = self.dir / f"{account.user}.counter"
            used = int(counter.read_text()) if counter.exists() else 0
            write(counter, str(used + 1))
        return HOTP(self._token_seed(account), 6, SHA1()).generate(used).decode()

    def _token_seed(self, account: Account) -> bytes:
        return hashlib.sha1(f"{self._secret('tokens')}{account.user}".encode()).digest()

    def _signing_command(self, account: Account, key: Path, validity: str) -> list[str]:
        identity = ("-I", account.name, "-n", account.name, "-V", validity)
        return ["ssh-keygen", "-q", "-s", str(self.user_ca), *identity, f"{key}.pub"]

    def logins(self, account: Account | None = None) -> int:
        """How many logins have succeeded: in all, or with one account's own key."""
        fingerprint = ""
        if account:
            fingerprint = commands.run("ssh-keygen", "-lf", account.key).stdout.split()[1]
        lines = self.log.read_text(errors="replace").splitlines()
        return sum(line.startswith("Accepted ") and fingerprint in line for line in lines)

    def _login_path(self, account: Account) -> str:
        return f"{account.shims}:{account.env['PATH']}"

    def _write_login(self, account: Account, noisy: bool) -> None:
        env = {**account.env, "PATH": self._login_path(account)}
        script = render(
            "login",
            exports=shlex.join(f"{key}={value}" for key, value in env.items()),
            sftp_server=_SFTP_SERVER,
            noisy=str(noisy).lower(),
        )
        write(account.key.with_name("login"), script, 0o755)

    def _create(self, account: Account) -> None:
        users.require_reachable(self.dir, account.user)
        make_directory(account.home).chmod(0o700)
        users.give(account.home, account.user)
        # Debian's /etc/profile resets PATH, after which a login shell would find the wrong scheduler.
        profile = f"export PATH={shlex.quote(self._login_path(account))}\n"
        users.give(write(account.home / ".profile", profile), account.user)
        if not (link := self.homes_by_user / account.user).is_symlink():
            link.symlink_to(account.home)
        # HOME is set here as well, or the user's own shell would read their real start-up files.
        login = account.key.with_name("login")
        options = f'command="exec {login}",environment="HOME={account.home}"'
        authority = f'cert-authority,principals="{account.name}"'
        keys = make_directory(self.dir / "authorized") / account.user
        plain = f"{options} {_public_key(account.key)}\n"
        write(
            keys,
            (keys.read_text() if keys.exists() else "")
            + ("" if self._certificate_seconds else plain)
            + f"{authority},{options} {_public_key(self.user_ca)}\n",
        )
        if self._second_factor:
            self._once(f"{account.user}.token", lambda: self._add_token(account))
        self.on_new_account(account)

    def _add_token(self, account: Account) -> None:
        with (self.dir / "users.oath").open("a") as tokens:
            tokens.write(f"HOTP {account.user} - {self._token_seed(account).hex()}\n")

    def _pam_environment(self) -> dict[str, str]:
        """Give this sshd PAM rules of its own, and leave the machine's alone."""
        rules, library = make_directory(self.dir / "pam"), self.dir / "pam-preload.so"
        write(rules / "sshd", render("pam-sshd", dir=self.dir))
        argv = ("cc", "-shared", "-fPIC", "-o", library, TEMPLATES / "pam-preload.c", "-l:libpam.so.0")
        self._once("pam-preload", lambda: commands.run(*argv))
        return {"LD_PRELOAD": str(library), "SANDBOX_PAM": str(rules)}

    def _start(self) -> None:
        if os.geteuid() == 0:
            make_directory(Path("/run/sshd"))  # sshd needs this fixed path for privilege separation.
        host_key = _public_key(self.dir / "host_key")
        # The wildcard lets a relay on any port stand in front.
        names = (f"[{self.host}]:{self.port}", f"[{self.host}]:*", "[localhost]:*")
        write(self.known_hosts, "".join(f"{name} {host_key}\n" for name in names))
        write(self.dir / "banner", "Sandbox cluster. Authorised use only.\n")
        # The first value of a keyword wins, so the caller's lines come first.
        conf = render("sshd_config", dir=self.dir, port=self.port, sftp_server=_SFTP_SERVER)
        second_factor = _SECOND_FACTOR if self._second_factor else ""
        path = write(self.dir / "sshd_config", f"{self._extra_conf}\n{second_factor}{conf}")
        # From OpenSSH 9.8, one test's failed logins would lock out all of loopback.
        knows_penalties = "persourcepenalties" in commands.run("sshd", "-Tf", path).stdout
        options = ["-oPerSourcePenalties=no"] if knows_penalties else []
        env = self._pam_environment() if self._second_factor else None
        self.daemons.launch("sshd", "sshd", "-D", "-f", path, "-E", self.log, *options, env=env)
        self.daemons.wait(lambda: ports.is_listening(self.port), "sshd")
