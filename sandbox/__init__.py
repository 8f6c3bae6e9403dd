"""Private real servers for tests and demos: each in one directory, on loopback and free ports."""

from sandbox.box import COMPONENTS, Sandbox
from sandbox.commands import SandboxError

__all__ = ["COMPONENTS", "Sandbox", "SandboxError"]
