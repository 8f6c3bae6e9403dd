"""Reading what is typed at the terminal, while the event loop goes on."""

import asyncio
import os
import sys
import threading
from concurrent.futures import Future


async def agrees(question: str) -> bool:
    print(question, end="", file=sys.stderr, flush=True)
    return (await read_line()).strip().lower() in (b"y", b"yes")


async def read_line() -> bytes:
    """`getpass` would block the connections, and in `to_thread` it would keep Ctrl-C from ending us."""
    result: Future[bytes] = Future()
    result.set_running_or_notify_cancel()

    def read() -> None:
        line = b""
        try:
            while not line.endswith(b"\n") and (byte := os.read(sys.stdin.fileno(), 1)):
                line += byte
        finally:
            result.set_result(line)

    threading.Thread(target=read, daemon=True).start()
    return await asyncio.wrap_future(result)
