"""PgBouncer with its default settings, in front of a sandbox's PostgreSQL."""

import os

from sandbox import ports, users
from sandbox.server import Server, render, write


class PgBouncer(Server):
    def __init__(
        self, directory: str | os.PathLike[str], *, target_port: int, user: str, password: str
    ) -> None:
        super().__init__(directory, target_port=target_port, user=user, password=password)
        self._target_port, self._login = target_port, f'"{user}" "{password}"\n'
        self.port = self._port("pgbouncer")

    def through(self, url: str) -> str:
        return url.replace(f":{self._target_port}/", f":{self.port}/")

    def _start(self) -> None:
        owner = users.dedicated("-db")  # PgBouncer refuses to run as root.
        users.give(write(self.dir / "users", self._login, 0o600), owner)
        settings = render("pgbouncer.ini", port=self.port, target=self._target_port, dir=self.dir)
        self.daemons.launch("pgbouncer", "pgbouncer", write(self.dir / "pgbouncer.ini", settings), user=owner)
        self.daemons.wait(lambda: ports.is_listening(self.port), "pgbouncer")
