"""What `./scripts/demo` runs: a sandbox, a worker, and a tour of the command line."""

import argparse
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from broker.config import token_hash
from sandbox import Sandbox, SandboxError, demo_dashboard, demo_tour, ports
from sandbox.daemons import Daemons
from sandbox.server import make_directory, write

_PREFIX = "hpc-broker-demo-"
_OPTIONS: dict[str, dict[str, object]] = {
    "rabbitmq": {"tls": False},
    "slurm": {"cpus": 8},
    "gridengine": {"slots": 8},
}
# A real site should be polled far less often, but these schedulers have no other users.
_EAGER = "poll_interval = 2\ninventory_interval = 2\nqueries_per_minute = 600\n"
_POOL = '\n[clusters.slurm.pools.small]\ncpus = 4\nwalltime = "1h"\n'


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="./scripts/demo", description="Run a few jobs on a private Slurm and Grid Engine, then clean up."
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--keep", action="store_true", help="leave it running, with its dashboard")
    choice.add_argument("--stop", metavar="DIR", type=Path, help="stop and remove a demo that was kept")
    args = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        if args.stop is None:
            run(keep=args.keep)
        elif args.stop.resolve().name.startswith(_PREFIX) and (args.stop / "worker").is_dir():
            remove(args.stop.resolve())
        else:
            sys.exit(f"demo: {args.stop} holds no demo")
    except SandboxError as error:
        sys.exit(f"demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def run(*, keep: bool) -> None:
    directory = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    directory.chmod(0o755)
    # The user's own settings must never point the demo at a real broker or database.
    overrides = [name for name in os.environ if name.startswith("HPC_BROKER_")]
    for name in overrides:
        del os.environ[name]
    try:
        demo_tour.heading("Starting RabbitMQ, Slurm and Grid Engine, each cluster behind an sshd of its own")
        box = Sandbox(directory, detached=keep, options=_OPTIONS).start("rabbitmq", "slurm", "gridengine")
        address, token = f"127.0.0.1:{ports.reserve()}", secrets.token_urlsafe(24)
        config = _configure(box, address, token)
        demo_tour.heading("Starting a worker")
        _start_worker(directory, config, keep=keep)
        try:
            demo_tour.run(directory)
            if keep:
                demo_dashboard.submit_jobs(directory)
        except SandboxError as error:
            ending = Daemons(directory / "worker").log("worker").read_text().splitlines()[-20:]
            raise SandboxError("\n".join([str(error), "The worker's log ends:", *ending])) from None
    except BaseException:
        remove(directory)
        raise
    if not keep:
        remove(directory)
        return
    demo_tour.heading("It is still running. This link opens its dashboard, signed in:")
    print(f"  http://{address}/#/?hours=1&token={token}")
    demo_tour.heading("In a terminal, try:")
    if overrides:
        print(f"  unset {' '.join(overrides)}")
    print(f"  export HPC_BROKER_CONFIG={config} PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH")
    print(f"  hpc-broker submit {directory}/hello.sh --follow")
    print("  hpc-broker top")
    demo_tour.heading("To stop it:")
    print(f"  ./scripts/demo --stop {directory}")


def remove(directory: Path) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # An interrupted clean-up would leave servers running.
    Daemons(directory / "worker").stop()
    Sandbox(directory).stop()
    shutil.rmtree(directory)
    demo_tour.heading("Stopped and removed everything that the demo started")


def _configure(box: Sandbox, address: str, token: str) -> Path:
    path = box.write_config()
    text = path.read_text().replace("\nscheduler = ", f"\n{_EAGER}scheduler = ")
    api = f'api_listen = "{address}"\ntoken_hashes = ["{token_hash(token)}"]\n'
    results = make_directory(box.dir / "results")
    return write(path, f'{api}{text}{_POOL}\n[stores.results]\nurl = "{results.as_uri()}"\n', 0o600)


def _start_worker(directory: Path, config: Path, *, keep: bool) -> None:
    daemons = Daemons(make_directory(directory / "worker"))
    if keep:
        daemons.detach()
    command = (*demo_tour.COMMAND, "--config", str(config))
    daemons.launch("worker", *command, "worker", grace=30)

    def answers() -> bool:
        asked = subprocess.run([*command, "list", "--reply-timeout", "5"], capture_output=True, check=False)
        return asked.returncode == 0

    daemons.wait(answers, "worker")


if __name__ == "__main__":
    main()
