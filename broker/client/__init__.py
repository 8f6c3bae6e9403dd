"""What producers and subscribers import. It loads no SQL or SSH library."""

from broker.client.blocking import BlockingClient
from broker.client.client import Client
from broker.client.errors import ClientError, NoAnswer, NoWorker, Unreachable
from broker.client.events import EventStream

__all__ = ["BlockingClient", "Client", "ClientError", "EventStream", "NoAnswer", "NoWorker", "Unreachable"]
