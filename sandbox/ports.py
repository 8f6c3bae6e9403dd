"""Loopback ports that neither the kernel nor another sandbox will hand out."""

import secrets
import socket
from pathlib import Path

from sandbox.commands import SandboxError

HOST = "127.0.0.1"


def reserve() -> int:
    """A free port outside the ephemeral range, which is ours for as long as this process lives."""
    low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    for _ in range(2000):
        port = 10000 + secrets.randbelow(65536 - 10000)
        if low <= port <= high:
            continue
        # An abstract socket is a lock that all users share and that leaves no file behind.
        with socket.socket(socket.AF_UNIX) as claim, socket.socket() as probe:
            try:
                claim.bind(f"\0hpc-broker-sandbox-{port}")
                probe.bind((HOST, port))
            except OSError:
                continue
            claim.detach()
            return port
    raise SandboxError(f"found no free port outside the ephemeral range {low}-{high}")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0
