import contextlib
import os
import socket
import socketserver
import threading
import time

import pytest

from sandbox.relay import Relay


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            while data := self.request.recv(1 << 18):
                self.request.sendall(data)


@pytest.fixture
def relay():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with Relay(server.server_address[1]) as relay:
            yield relay
        server.shutdown()


def connect(relay):
    return socket.create_connection(("127.0.0.1", relay.port), timeout=20)


def echoes(link):
    link.sendall(b"ping")
    return link.recv(4) == b"ping"


def test_a_cut_resets_open_connections_and_allows_new_ones(relay):
    with connect(relay) as link:
        assert echoes(link)
        relay.cut()
        with pytest.raises(ConnectionResetError):
            link.recv(1)
    with connect(relay) as link:
        assert echoes(link)
    assert relay.connections == 2


def test_a_frozen_link_is_silent_and_loses_nothing(relay):
    with connect(relay) as link:
        assert echoes(link)
        relay.freeze()
        link.sendall(b"held")
        link.settimeout(0.2)
        with pytest.raises(TimeoutError):
            link.recv(4)
        link.settimeout(20)
        relay.thaw()
        assert link.recv(4) == b"held"


def test_refusing_turns_away_only_new_connections(relay):
    with connect(relay) as link:
        assert echoes(link)
        relay.refuse()
        with pytest.raises(ConnectionRefusedError):
            connect(relay)
        assert echoes(link)
    relay.accept()
    with connect(relay) as link:
        assert echoes(link)


def test_a_delay_applies_each_way_without_limiting_throughput(relay):
    relay.delay = 0.25
    payload = os.urandom(16 << 20)
    with connect(relay) as link, link.makefile("rb") as replies:
        began = time.monotonic()
        assert echoes(link)
        assert time.monotonic() - began >= 0.5

        began = time.monotonic()
        link.sendall(payload)
        link.shutdown(socket.SHUT_WR)
        assert replies.read() == payload
        # Paying the delay for each chunk in turn would take at least 16 s.
        assert time.monotonic() - began < 15


def test_a_url_is_pointed_at_the_relay(relay):
    assert relay.through("amqp://u:p@127.0.0.1:5672/v?a=1") == f"amqp://u:p@127.0.0.1:{relay.port}/v?a=1"
