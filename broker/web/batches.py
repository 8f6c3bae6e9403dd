"""Gathering the commands of concurrent calls, so that they share a transaction as AMQP deliveries do."""

import asyncio
from collections import deque
from collections.abc import Sequence

from broker.api.calls import Command, is_costly
from broker.api.service import Api
from broker.messages.http import MAX_BATCH
from broker.messages.replies import Reply

_Waiting = tuple[Sequence[Command], asyncio.Future[list[Reply]]]


def _can_share(commands: Sequence[Command]) -> bool:
    return not any(is_costly(command.request) for command in commands)


def _fits(commands: Sequence[Command], room: int) -> bool:
    return len(commands) <= room and _can_share(commands)


class Batches:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._waiting: deque[_Waiting] = deque()
        self._recording: asyncio.Task[None] | None = None

    async def execute(self, commands: Sequence[Command]) -> list[Reply]:
        """The commands are recorded even if this call is cancelled. Raises DatabaseUnavailable."""
        replies: asyncio.Future[list[Reply]] = asyncio.get_running_loop().create_future()
        self._waiting.append((commands, replies))
        if self._recording is None or self._recording.done():
            self._recording = asyncio.create_task(self._record_all())
        return await replies

    async def _record_all(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft()]
            commands = list(batch[0][0])
            room = MAX_BATCH if _can_share(commands) else 0
            while self._waiting and _fits(self._waiting[0][0], room - len(commands)):
                batch.append(self._waiting.popleft())
                commands += batch[-1][0]
            try:
                replies = iter(await self._api.execute(commands))
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
                continue
            for own, future in batch:
                result = [next(replies) for _ in own]
                if not future.done():
                    future.set_result(result)
