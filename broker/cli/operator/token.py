"""`token`."""

import secrets

from broker import config
from broker.cli.arguments import options
from broker.cli.render import output


def token(*, json: options.Json = False) -> None:
    """Make a token for the HTTP API, and the hash to put in `token_hashes`. Neither is stored anywhere."""
    secret = f"hpcb_{secrets.token_urlsafe(32)}"
    digest = config.token_hash(secret)
    if json:
        output.print_json({"token": secret, "hash": digest})
    else:
        output.write(f"token: {secret}\nhash:  {digest}\n".encode())
