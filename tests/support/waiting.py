import asyncio
import inspect
import time

# How many seconds a wait may take by default. On a busy machine a step can be thirty times slower than usual.
PATIENCE = 100


async def until(condition, what="the condition", timeout=PATIENCE, interval=0.05):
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
        # A short interval grows to four times its length in three seconds. A long one stays as it is.
        growth = min(1 + waited, 4) if interval < 0.5 else 1
        await asyncio.sleep(interval * growth)
