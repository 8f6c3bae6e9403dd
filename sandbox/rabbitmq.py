"""One RabbitMQ node: Debian's, or version 4 when SANDBOX_RABBITMQ=4."""

import os
import secrets
import subprocess
from pathlib import Path
from urllib.parse import quote

from sandbox import commands, ports, tls
from sandbox.commands import SandboxError
from sandbox.daemons import Daemons
from sandbox.server import Server, render, write

# Without the +sbwt flags, Erlang's idle scheduler threads use CPU.
_ERLANG_FLAGS = (
    "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none"
)


def _binary(text: str) -> str:
    return f"<<{','.join(map(str, text.encode()))}>>"


class RabbitMQ(Server):
    """`epmd_port` names a port mapper that is already running, which the nodes of a cluster share."""

    user = "sandbox"

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        tls: bool = False,
        version: str | None = None,
        extra_conf: str = "",
        plugins: str = "",
        epmd_port: int | None = None,
    ) -> None:
        version = version or os.environ.get("SANDBOX_RABBITMQ") or "3"
        if version not in {"3", "4"}:
            raise SandboxError(f"SANDBOX_RABBITMQ must be 3 or 4, not {version!r}")
        super().__init__(
            directory, tls=tls, version=version, extra_conf=extra_conf, plugins=plugins, epmd_port=epmd_port
        )
        self._epmd_port = epmd_port
        self._tls = tls
        self._extra_conf = extra_conf
        self._plugins = plugins
        self.port = self._port("amqp")
        self.node_name = f"sandbox{self.port}@localhost"
        self.password = self._secret("password")
        self.url = self.url_for(self.user, self.password)
        self.ca_file = self.dir / "ca.pem"
        # Debian's commands in /usr/sbin insist on the packaged user and directories.
        prefix = commands.CACHE / "rabbitmq4" if version == "4" else Path("/usr")
        self._scripts = prefix / "lib/rabbitmq" / ("sbin" if version == "4" else "bin")
        self._env = {
            "PATH": f"{prefix}/bin:{prefix}/lib/erlang/bin:{commands.SYSTEM_PATH}",
            "HOME": str(self.dir),
            "ERL_AFLAGS": _ERLANG_FLAGS,
            "ERL_EPMD_ADDRESS": ports.HOST,
            "ERL_EPMD_PORT": str(epmd_port or self._port("epmd")),
            "RABBITMQ_NODENAME": self.node_name,
            "RABBITMQ_DIST_PORT": str(self._port("dist")),
            "RABBITMQ_CONF_ENV_FILE": str(self.dir / "absent"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.dir / "advanced.config"),
            "RABBITMQ_CONFIG_FILE": str(self.dir / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.dir / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.dir / "data"),
            "RABBITMQ_LOG_BASE": str(self.dir),
            "RABBITMQ_LOGS": "-",
            # Otherwise a shell stays in between, and the pid would not be the node's.
            "RUNNING_UNDER_SYSTEMD": "true",
        }

    @property
    def tls_port(self) -> int:
        if not self._tls:
            raise SandboxError("this RabbitMQ was made without tls=True")
        return self._port("amqps")

    @property
    def tls_url(self) -> str:
        return f"amqps://{self.user}:{self.password}@localhost:{self.tls_port}/"

    def url_for(self, user: str, password: str, vhost: str = "/") -> str:
        path = "" if vhost == "/" else quote(vhost, safe="")
        login = f"{quote(user, safe='')}:{quote(password, safe='')}"
        return f"amqp://{login}@{ports.HOST}:{self.port}/{path}"

    def ctl(self, *args: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Run rabbitmqctl, which boots an Erlang machine each time."""
        return commands.run(self._scripts / "rabbitmqctl", *args, env=self._env, check=check)

    def import_definitions(self, text: str) -> None:
        # Test processes share this server, so each import has a file of its own.
        file = write(self.dir / f"definitions-{secrets.token_hex(4)}.json", text)
        self.ctl("import_definitions", str(file))

    def evaluate(self, expression: str) -> str:
        """Evaluate Erlang on the node, in milliseconds, and return the printed value."""
        address = f"{ports.HOST}:{self._env['RABBITMQ_DIST_PORT']}"
        argv = ("erl_call", "-address", address, "-R", "-e")
        answer = commands.run(*argv, env=self._env, stdin=f"{expression}.\n").stdout.strip()
        if not answer.startswith("{ok,"):
            raise SandboxError(f"{expression} gave {answer}")
        return answer.removeprefix("{ok,").removesuffix("}").strip()

    def add_user(
        self,
        name: str,
        password: str | None = None,
        *,
        vhost: str = "/",
        configure: str = ".*",
        write: str = ".*",
        read: str = ".*",
    ) -> str:
        """Create a user, or reset its password and permissions, and return its URL."""
        password = password or secrets.token_hex(16)
        arguments = f"{_binary(name)}, {_binary(password)}, {_binary(self.user)}"
        self.evaluate(
            f"ok = case rabbit_auth_backend_internal:lookup_user({_binary(name)}) of "
            f"{{ok, _}} -> rabbit_auth_backend_internal:change_password({arguments}); "
            f"_ -> rabbit_auth_backend_internal:add_user({arguments}) end"
        )
        self._permit(name, vhost, configure, write, read)
        return self.url_for(name, password, vhost)

    def add_vhost(self, name: str) -> str:
        """Create a virtual host and return the main user's URL for it."""
        self.evaluate(f"ok = rabbit_vhost:add({_binary(name)}, {_binary(self.user)})")
        self._permit(self.user, name, ".*", ".*", ".*")
        return self.url_for(self.user, self.password, name)

    def delete_vhost(self, name: str) -> None:
        self.evaluate(f"ok = rabbit_vhost:delete({_binary(name)}, {_binary(self.user)})")

    def start_epmd(self, daemons: Daemons) -> None:
        daemons.launch("epmd", "epmd", env=self._env)
        daemons.wait(lambda: ports.is_listening(int(self._env["ERL_EPMD_PORT"])), "epmd")

    def _permit(self, user: str, vhost: str, *patterns: str) -> None:
        arguments = ", ".join(map(_binary, (user, vhost, *patterns, self.user)))
        self.evaluate(f"ok = rabbit_auth_backend_internal:set_permissions({arguments})")

    def _start(self) -> None:
        conf = render("rabbitmq.conf", port=self.port, user=self.user, password=self.password)
        if self._tls:
            self._once("certificates", lambda: tls.make_certificates(self.dir))
            conf += render("rabbitmq-tls.conf", port=self.tls_port, dir=self.dir)
        write(self.dir / "rabbitmq.conf", f"{conf}{self._extra_conf}\n", 0o600)
        write(self.dir / "plugins", f"[{self._plugins}].\n")
        if self._epmd_port is None:
            self.start_epmd(self.daemons)
        self.daemons.launch("rabbitmq", self._scripts / "rabbitmq-server", env=self._env, grace=20)
        listeners = [self.port, self.tls_port] if self._tls else [self.port]
        self.daemons.wait(lambda: all(map(ports.is_listening, listeners)), "rabbitmq", timeout=600)

    def stop(self) -> None:
        self.daemons.stop("rabbitmq")
        super().stop()
