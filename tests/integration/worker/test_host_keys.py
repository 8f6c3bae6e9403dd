"""Every hop's host key is verified, whatever the ssh config says. OpenSSH is the reference."""

import asyncio
import socket
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from broker.config import Cluster
from broker.ssh.login import Login, SshError
from sandbox.relay import Relay
from tests.support import until

NONE, WRONG = " UserKnownHostsFile none\n", " UserKnownHostsFile {wrong}\n"
CHAIN = "Host target\n ProxyJump first,second\n"
NESTED = "Host target\n ProxyJump second\nHost second\n ProxyJump first\n"

ACCEPTED = {
    "direct": "",
    "chain": CHAIN,
    "nested": NESTED,
    "uri": "Host target\n ProxyJump ssh://{user}@first:{port}\n",
    "jump in the final pass": "Match final originalhost target\n ProxyJump first\n",
    "a later hop's own jump is not used": f"{CHAIN}Host second\n ProxyJump third\nHost third\n{WRONG}",
    "a missing file beside the right one": "Host *\n UserKnownHostsFile {wrong}.absent {right}\n",
    "the global file alone": f"Host *\n{NONE} GlobalKnownHostsFile {{right}}\n",
    "the first pass wins": f"Match final\n{NONE}Host *\n UserKnownHostsFile {{right}}\n",
    "another key is revoked": "Host *\n RevokedHostKeys {other_key}\n",
}
# With the host that the refusal must name.
REFUSED = {
    "none": (f"Host target\n{NONE}", "target"),
    "none in capitals": ("Host target\n userknownhostsfile=NONE\n", "target"),
    "null": ("Host target\n UserKnownHostsFile /dev/null\n", "target"),
    "none in the final pass": (f"Match final\n{NONE}", "target"),
    "none in an included file": ("Include {included}\n", "target"),
    "none at the end of a chain": (f"{CHAIN}Match final originalhost target\n{NONE}", "target"),
    "none for the first hop": (f"{CHAIN}Host first\n{NONE}", "first"),
    "none for the second hop": (f"{CHAIN}Host second\n{NONE}", "second"),
    "none for a nested hop": (f"{NESTED}Host first\n{NONE}", "first"),
    "none for a hop in the final pass": (f"{CHAIN}Match final originalhost second\n{NONE}", "second"),
    "none for a hop of the final pass": (
        f"Match final originalhost target\n ProxyJump first\nHost first\n{NONE}",
        "first",
    ),
    "a changed key on a hop": (f"{CHAIN}Host second\n{WRONG}", "second"),
    "an alias with no key of its own": ("Host target\n HostKeyAlias elsewhere\n", "target"),
    "a revoked key": ("Host target\n RevokedHostKeys {host_key}\n", "target"),
    "a revoked key on a hop": (f"{CHAIN}Host first\n RevokedHostKeys {{host_key}}\n", "first"),
}


@pytest.fixture
def site(servers, tmp_path, monkeypatch):
    """One sshd under several names. The jump hosts are relays to it, which count their connections."""
    sshd, account = servers.cluster("slurm").sshd, servers.account("slurm")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    other_key = account.key.with_suffix(".pub")
    (tmp_path / "wrong").write_text(f"[{sshd.host}]:* {other_key.read_text()}")
    (tmp_path / "included").write_text(f"Match final\n{NONE}")
    values = {name: tmp_path / name for name in ("wrong", "included")}
    values |= {"right": sshd.known_hosts, "host_key": sshd.dir / "host_key.pub", "other_key": other_key}
    with ExitStack() as stack:
        relays = {name: stack.enter_context(Relay(sshd.port)) for name in ("first", "second")}
        # These come last and in the final pass, so that a case's own lines win over them.
        common = "".join(f"Host {name}\n Port {relay.port}\n" for name, relay in relays.items()) + (
            f"Host *\n HostName {sshd.host}\n Port {sshd.port}\n User {account.user}\n"
            f" IdentityFile {account.key}\n BatchMode yes\n UpdateHostKeys no\n GlobalKnownHostsFile none\n"
            f"Match final\n UserKnownHostsFile {sshd.known_hosts}\n"
        )
        file = tmp_path / ".ssh/config"
        file.parent.mkdir()

        def login(text, named=False):
            file.write_text(text.format(user=account.user, port=relays["first"].port, **values) + common)
            return Login(Cluster(scheduler="slurm", host="target", ssh_config=str(file) if named else None))

        async def ssh():
            argv = ["ssh", "-F", file, "target", "true"]
            return await asyncio.to_thread(subprocess.run, argv, capture_output=True, text=True, input="")

        yield SimpleNamespace(login=login, ssh=ssh, relays=relays, sshd=sshd, **values)


@pytest.mark.parametrize("case", ACCEPTED)
async def test_what_openssh_accepts_is_accepted_by_the_same_route(site, case):
    async with await site.login(ACCEPTED[case]).connect() as connection:
        assert (await connection.run("echo in")).stdout == "in\n"
    ours = [relay.connections for relay in site.relays.values()]

    assert (await site.ssh()).returncode == 0
    assert [relay.connections for relay in site.relays.values()] == [2 * count for count in ours]


@pytest.mark.parametrize("case", REFUSED)
async def test_what_openssh_refuses_is_refused(site, case):
    text, host = REFUSED[case]
    for named in (False, True):
        with pytest.raises(SshError, match=f"the host key of {host} is unknown or has changed"):
            await site.login(text, named).connect()

    assert "Host key verification failed" in (await site.ssh()).stderr


async def test_a_config_that_the_settings_name_holds_for_the_jump_hosts_too(site, monkeypatch, tmp_path):
    login = site.login(CHAIN, named=True)
    monkeypatch.setenv("HOME", str(tmp_path / "elsewhere"))
    async with await login.connect():
        assert [relay.connections for relay in site.relays.values()] == [1, 1]


async def test_the_config_cannot_turn_the_check_off_as_it_can_for_openssh(site):
    login = site.login(f"{CHAIN}Host first\n StrictHostKeyChecking no\n UserKnownHostsFile /dev/null\n")
    assert (await site.ssh()).returncode == 0

    with pytest.raises(SshError, match=r"the host key of first .* name that in `UserKnownHostsFile`"):
        await login.connect()


async def test_a_block_for_the_canonical_name_counts(site, monkeypatch, tmp_path):
    # `ssh -G` finds the name in this file, so no DNS server is asked.
    (tmp_path / "hosts").write_text(f"{site.sshd.host} target.site.test\n")
    (tmp_path / "known").write_text(f"[target.site.test]:* {site.host_key.read_text()}")
    monkeypatch.setenv("LD_PRELOAD", "libnss_wrapper.so")
    monkeypatch.setenv("NSS_WRAPPER_HOSTS", str(tmp_path / "hosts"))
    lookup = socket.getaddrinfo

    def resolver(host, *rest, **named):
        return lookup(site.sshd.host if host == "target.site.test" else host, *rest, **named)

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    text = "HostName %h\nCanonicalizeHostname yes\nCanonicalDomains site.test\n"
    text += "Host *.site.test\n UserKnownHostsFile "

    async with await site.login(text + f"{tmp_path}/known\n").connect():
        pass
    with pytest.raises(SshError, match="the host key of target"):
        await site.login(text + "none\n").connect()


async def test_a_key_added_for_a_jump_host_is_tried_at_once_and_closing_ends_every_hop(site):
    login = site.login(f"{CHAIN}Host second\n{WRONG}")
    for _ in range(2):
        with pytest.raises(SshError, match=f"add it to {site.wrong}"):
            await login.connect()
    assert site.relays["first"].connections == 1

    site.wrong.write_text(site.sshd.known_hosts.read_text())
    (await login.connect()).close()
    await until(lambda: not any(relay._links for relay in site.relays.values()), "the hops to close")


async def test_a_loop_of_jump_hosts_and_a_binary_revocation_list_are_named(site, tmp_path):
    with pytest.raises(SshError, match="`ProxyJump` goes round in a loop"):
        await site.login("Host *\n ProxyJump first\n").connect()
    subprocess.run(["ssh-keygen", "-qkf", tmp_path / "list", site.host_key], check=True)
    with pytest.raises(SshError, match="binary revocation list"):
        await site.login(f"RevokedHostKeys {tmp_path}/list\n").connect()
    assert site.relays["first"].connections == 0
