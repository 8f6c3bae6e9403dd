"""Why a request got no reply. A reply that says no is a `Refusal` instead."""


class ClientError(Exception):
    """The request got no reply. Repeat a submit under its id, and any other under its `request_id`."""


class Unreachable(ClientError):
    """RabbitMQ or the HTTP API cannot be reached, or will not let this login or token in."""


class NoWorker(ClientError):
    """No worker has ever run in this namespace, so there is nowhere to send a request."""


class NoAnswer(ClientError):
    """No worker answered in time.

    Over RabbitMQ, a submit or a control request stays queued for the next worker. Over HTTP, it may or may
    not have been recorded.
    """
