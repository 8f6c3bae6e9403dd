import asyncio
import inspect
import time


async def until(condition, what="the condition", timeout=60, interval=0.05):
    """Call a plain or async function until it returns something true, and return that.

    The longer the wait, the less often it asks, because asking takes CPU time from what is waited for.
    """
    began = time.monotonic()
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        waited = time.monotonic() - began
        assert waited < timeout, f"waited {timeout} s in vain for {what}"
        await asyncio.sleep(interval * min(1 + waited, 4) if interval < 0.5 else interval)
