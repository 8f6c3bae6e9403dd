"""A throwaway certificate authority, and a server certificate for `localhost` alone."""

from pathlib import Path

from sandbox import commands

_NEW = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 -config /dev/null"
_AUTHORITY = (
    "-subj /CN=sandbox-ca -keyout ca.key -out ca.pem -addext basicConstraints=critical,CA:TRUE "
    "-addext keyUsage=critical,keyCertSign -addext subjectKeyIdentifier=hash"
)
_SERVER = (
    "-subj /CN=localhost -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
    "-addext subjectAltName=DNS:localhost -addext extendedKeyUsage=serverAuth "
    "-addext authorityKeyIdentifier=keyid"
)


def make_certificates(directory: Path) -> None:
    """Write ca.pem, server.pem and server.key."""
    for subject in (_AUTHORITY, _SERVER):
        commands.run("openssl", *_NEW.split(), *subject.split(), cwd=directory)
