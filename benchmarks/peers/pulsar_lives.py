"""Print the seconds that Pulsar takes from the first request on AMQP to the last job's final status.

Usage: pulsar_lives.py JOBS SETTINGS, where SETTINGS is a cluster's table as JSON, with `amqp_url` and a
`directory` that the cluster shares.
"""

import json
import logging
import os
import pwd
import queue
import secrets
import sys
import threading
import time
from pathlib import Path

from pulsar.client.amqp_exchange_factory import get_exchange
from pulsar.core import PulsarApp

WARM_UP = 8

jobs, settings = int(sys.argv[1]), json.loads(sys.argv[2])
directory, name = Path(settings["directory"]), f"m{secrets.token_hex(4)}"
logging.disable(logging.WARNING)
# Pulsar must run as the cluster's user, and it reads its known hosts from the home directory.
key, user = Path(settings["key"]).read_text(), pwd.getpwnam(settings["user"])
known_hosts = Path(settings["known_hosts"]).read_text()
os.setuid(user.pw_uid)
os.chdir(directory)
os.environ["HOME"] = str(directory)
(directory / ".ssh").mkdir()
(directory / ".ssh/known_hosts").write_text(known_hosts)
(directory / "key").write_text(key)
manager = {
    "type": "queued_cli",
    "job_plugin": "Slurm",
    "shell_plugin": "ParamikoShell",
    "shell_hostname": settings["host"],
    "shell_port": settings["port"],
    "shell_username": settings["user"],
    "shell_private_key": str(directory / "key"),
}
app = PulsarApp(
    managers={name: manager},
    message_queue_url=settings["amqp_url"],
    staging_directory=str(directory / "staging"),
    persistence_directory=str(directory / "persisted"),
    conda_auto_init=False,
    conda_auto_install=False,
)
exchange, ends = get_exchange(settings["amqp_url"], name, {}), queue.Queue()


def on_status(body, message):
    message.ack()
    if body["complete"] == "true":
        ends.put(body)


def run(prefix, count):
    began = time.time()
    for number in range(count):
        exchange.publish(
            "setup", {"job_id": f"{prefix}{number}", "command_line": "echo hello", "setup": True}
        )
    for _ in range(count):
        end = ends.get(timeout=120)
        assert (end["status"], end["returncode"]) == ("complete", 0), end
    return time.time() - began


threading.Thread(target=exchange.consume, args=("status_update", on_status), daemon=True).start()
time.sleep(5)  # Its threads declare their queues, and do not say when they have.
try:
    run("w", WARM_UP)
    print(run("j", jobs), flush=True)
except Exception:
    sys.excepthook(*sys.exc_info())
os._exit(0)  # Pulsar's threads would keep the process alive.
