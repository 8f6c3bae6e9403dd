"""Why a request got no reply. A reply that says no is a `Refusal` instead."""


class ClientError(Exception):
    """The request got no reply. Sending it again is safe."""


class Unreachable(ClientError):
    """RabbitMQ or the HTTP API cannot be reached, or will not let this login or token in."""


class NoWorker(ClientError):
    """No worker has ever run in this namespace, so there is nowhere to send a request."""


class NoAnswer(ClientError):
    """No worker answered in time. The request is stored, for the next worker to carry out or refuse."""
