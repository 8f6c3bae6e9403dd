import asyncio
import inspect
import time


async def until(condition, what="the condition", timeout=60, interval=0.05):
    """Call a plain or async function until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"waited {timeout} s in vain for {what}"
        await asyncio.sleep(interval)
