"""A PostgreSQL server that takes passwords over TCP."""

import os
import secrets
import shutil
import signal
from pathlib import Path

from sandbox import commands, ports, tls, users
from sandbox.commands import SandboxError
from sandbox.server import Server, render, write


def _program(name: str) -> Path:
    versions = Path("/usr/lib/postgresql").glob("*/bin/postgres")
    newest = max(versions, key=lambda path: float(path.parts[-3]), default=None)
    if newest is None:
        raise SandboxError("PostgreSQL is not installed: run ./scripts/setup")
    return newest.with_name(name)


class Postgres(Server):
    user = "sandbox"

    def __init__(self, directory: str | os.PathLike[str], *, tls: bool = False, extra_conf: str = "") -> None:
        super().__init__(directory, tls=tls, extra_conf=extra_conf)
        self._tls = tls
        self._extra_conf = extra_conf
        self._data = self.dir / "data"
        self.port = self._port("postgres")
        self.password = self._secret("password")
        self.url = self._url("postgres")
        self.ca_file = self.dir / "ca.pem"

    def create_database(self, name: str | None = None, *, tls: bool = False) -> str:
        """Make an empty database and return its URL. With `tls`, the URL names the certificate's host."""
        name = name or f"db_{secrets.token_hex(6)}"
        self.sql('CREATE DATABASE :"name"', name=name)
        return self._url(name, "localhost" if tls else ports.HOST)

    def make_standby_of(self, primary: "Postgres") -> None:
        """Replace a stopped server's data. It then streams from the primary until it is promoted."""
        owner = users.dedicated("-db")
        shutil.rmtree(self._data, ignore_errors=True)
        self._data.mkdir(0o700)
        users.give(self._data, owner)
        source = f"--dbname={primary.url}"
        options = ("--write-recovery-conf", "--checkpoint=fast", "--no-sync")
        backup = (_program("pg_basebackup"), source, f"--pgdata={self._data}", *options)
        commands.run(*backup, user=owner, timeout=600)
        self._once("initdb", lambda: None)
        write(self.dir / "password.secret", primary.password, 0o600)
        self.password, self.url = primary.password, primary.url.replace(f":{primary.port}/", f":{self.port}/")

    def sql(self, statement: str, database: str = "postgres", **variables: str) -> str:
        """Run SQL through psql and return the bare rows."""
        env = {
            "PGHOST": ports.HOST,
            "PGPORT": str(self.port),
            "PGUSER": self.user,
            "PGPASSWORD": self.password,
            "PGDATABASE": database,
        }
        settings = [f"--set={k}={v}" for k, v in {"ON_ERROR_STOP": "1", **variables}.items()]
        result = commands.run(_program("psql"), "-XAtq", *settings, env=env, stdin=statement)
        return result.stdout.strip()

    def _url(self, database: str, host: str = ports.HOST) -> str:
        return f"postgresql://{self.user}:{self.password}@{host}:{self.port}/{database}"

    def _start(self) -> None:
        owner = users.dedicated("-db")  # PostgreSQL refuses to run as root
        users.require_reachable(self.dir, owner)
        self._once("initdb", lambda: self._initialise(owner))
        if self._tls:
            self._once("certificates", lambda: tls.make_certificates(self.dir))
            users.give(self.dir / "server.key", owner)
        conf = render("postgresql.conf", port=self.port, dir=self.dir, ssl=self._tls)
        write(self._data / "postgresql.conf", f"{conf}{self._extra_conf}\n")
        if not self.pids:
            self.daemons.stop()  # The backends of a killed server would block the next one.
        argv = (_program("postgres"), "-D", self._data)
        # SIGTERM would wait for every client to leave.
        self.daemons.launch("postgres", *argv, user=owner, stop_signal=signal.SIGINT)
        probe = (_program("pg_isready"), "-h", ports.HOST, "-p", str(self.port), "-U", self.user)
        self.daemons.wait(
            lambda: commands.run(*probe, "-d", "postgres", check=False).returncode == 0, "postgres"
        )

    def _initialise(self, owner: str) -> None:
        shutil.rmtree(self._data, ignore_errors=True)  # An interrupted first start may leave it.
        self._data.mkdir(0o700)
        password_file = write(self.dir / "initial-password", self.password, 0o600)
        for path in (self._data, password_file):
            users.give(path, owner)
        commands.run(
            _program("initdb"),
            f"--pgdata={self._data}",
            f"--username={self.user}",
            f"--pwfile={password_file}",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--no-sync",
            user=owner,
        )
        password_file.unlink()
