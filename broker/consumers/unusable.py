"""What becomes of a request that cannot be used: its sender gets the error, or it is a dead letter."""

from contextlib import suppress

from aiormq import Channel
from aiormq.exceptions import DeliveryError
from pamqp.commands import Basic

from broker import metrics
from broker.amqp import codec
from broker.amqp.topology import Names
from broker.consumers import dead_letters
from broker.consumers.delivery import USER_HEADER, Delivery
from broker.consumers.direct_replies import is_direct
from broker.consumers.replies import Replies, reply_properties
from broker.messages.replies import Error
from broker.messages.states import Code

_CONFIRM_TIMEOUT = 2


class UnusableRequests:
    def __init__(self, names: Names, confirmed: Channel, replies: Replies, login: str | None) -> None:
        self._names, self._confirmed, self._replies, self._login = names, confirmed, replies, login

    async def dispose_of(self, delivery: Delivery) -> None:
        """Afterwards the delivery can be acknowledged.

        A dead letter holds the job's secrets, so none is kept once the error is in the sender's queue.
        """
        error = delivery.reply
        assert isinstance(error, Error)
        if not _reply_can_replace_letter(delivery, error):
            await self._keep(delivery, error)
            await self._replies.send([delivery])
        elif not await self._reply_arrives(delivery):
            await self._keep(delivery, error)

    async def _reply_arrives(self, delivery: Delivery) -> bool:
        with suppress(DeliveryError, TimeoutError):  # The queue is full, or has lost its majority.
            outcome = await self._confirmed.basic_publish(
                codec.encode(delivery.reply, delivery.encoding),
                routing_key=delivery.reply_to or "",
                properties=reply_properties(delivery),
                mandatory=True,
                timeout=_CONFIRM_TIMEOUT,
            )
            return isinstance(outcome, Basic.Ack)
        return False

    async def _keep(self, delivery: Delivery, error: Error) -> None:
        properties = dead_letters.dead_letter_properties(delivery, error.message, self._login)
        await self._confirmed.basic_publish(
            delivery.message.body, exchange=self._names.dead, properties=properties
        )
        metrics.DEAD_LETTERED.inc()


def _reply_can_replace_letter(delivery: Delivery, error: Error) -> bool:
    """An operator should see the broker's own faults and failed replays, even if the sender is told too."""
    return (
        delivery.reply_to is not None
        and not is_direct(delivery.reply_to)  # RabbitMQ does not tell whether such a reply arrived.
        and error.code != Code.UNAVAILABLE
        and USER_HEADER not in delivery.headers
    )
