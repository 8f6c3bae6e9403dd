import subprocess
import sys

PROGRAM = """
import asyncio, sys
from pamqp import commands, decode

def decoders():
    return commands.Basic.Properties.unmarshal, dict(decode.METHODS)

async def connect():
    async with Client(sys.argv[1], namespace="unused"):
        pass

before = decoders()
from broker import Client
asyncio.run(connect())
assert decoders() == before

from broker.amqp import internals
internals.tolerate_undecodable_properties()
assert decoders() != before, "this test no longer looks at what is patched"
"""


def test_importing_and_connecting_the_client_leaves_pamqp_as_it_is(servers):
    subprocess.run([sys.executable, "-c", PROGRAM, servers.amqp_url], check=True)
