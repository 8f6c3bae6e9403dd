"""A config that lets `ssh` in lets the broker in."""

import asyncio
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from broker.config import Cluster
from broker.ssh import route
from broker.ssh.login import Login, SshError
from sandbox.relay import Relay

KEY, HOSTS = "IdentityFile {key}\n", "UserKnownHostsFile {hosts}\n"
CASES = {
    "an absent key beside a good one": f"IdentityFile {{home}}/absent\n{KEY}{HOSTS}",
    "a file that is no key beside a good one": f"IdentityFile {{hosts}}\n{KEY}{HOSTS}",
    "an absent certificate": f"CertificateFile {{home}}/absent\n{KEY}{HOSTS}",
    "absent known hosts beside good ones": f"{KEY}UserKnownHostsFile {{home}}/absent {{hosts}}\n",
    "tokens and spaces in known hosts": f'{KEY}UserKnownHostsFile "{{home}}/a b/%h"\n',
    "tokens and variables in a key's name": f'{HOSTS}IdentityFile "${{{{HOME}}}}/a b/%n-%r"\n',
    "%n in Match exec": f'{HOSTS}Match exec "test %n = target"\n{KEY}',
    "$HOME in a noisy ProxyCommand": f"{KEY}{HOSTS}ProxyCommand $HOME/proxy %h %p\n",
    "a keyword that may be unknown": f"IgnoreUnknown UseKeychain\nUseKeychain yes\n{KEY}{HOSTS}",
    "an agent that has gone": f"IdentityAgent {{home}}/absent\n{KEY}{HOSTS}",
    "chosen algorithms": f"{KEY}{HOSTS}Ciphers aes128-ctr\nMACs hmac-sha2-512\nCompression yes\n",
    "a named certificate": f"IdentityFile {{home}}/rsa\nCertificateFile {{home}}/signed\n{HOSTS}",
}
WITH_AGENT = {
    "a certificate whose key is in the agent": f"CertificateFile {{home}}/signed\n{HOSTS}",
    "the same, with only the public key named": (
        f"IdentitiesOnly yes\nIdentityFile {{home}}/only.pub\nCertificateFile {{home}}/signed\n{HOSTS}"
    ),
}


@pytest.fixture(scope="module")
def rsa(servers, tmp_path_factory):
    """A folder with an RSA key that gets in only with its certificate, `signed`."""
    sshd, account, folder = (
        servers.cluster("slurm").sshd,
        servers.account("slurm"),
        tmp_path_factory.mktemp("k"),
    )
    subprocess.run(["ssh-keygen", "-qt", "rsa", "-b", "2048", "-N", "", "-f", folder / "rsa"], check=True)
    (folder / "rsa.pub").rename(folder / "only.pub")
    sign = ["ssh-keygen", "-qs", sshd.user_ca, "-I", "test", "-n", account.name, folder / "only.pub"]
    subprocess.run(sign, check=True)
    (folder / "only-cert.pub").rename(folder / "signed")
    return folder


@pytest.fixture
def site(servers, home, rsa):
    sshd, account = servers.cluster("slurm").sshd, servers.account("slurm")
    shutil.copytree(rsa, home, dirs_exist_ok=True)
    (home / "a b").mkdir()
    shutil.copy(sshd.known_hosts, home / "a b" / sshd.host)
    shutil.copy(account.key, home / "a b" / f"target-{account.user}")
    # With -v, this proxy writes to its standard error all through the handshake.
    (home / "proxy").write_text(
        f"#!/bin/sh\nexec ssh -v -F none -o UserKnownHostsFile={sshd.known_hosts} -i {account.key} "
        f'-p {sshd.port} -W "$1:$2" {account.user}@{sshd.host}\n'
    )
    (home / "proxy").chmod(0o755)
    address = f"Host *\nHostName {sshd.host}\nPort {sshd.port}\nUser {account.user}\nUpdateHostKeys no\n"

    def write(text, file=home / ".ssh/config"):
        file.write_text(text.format(key=account.key, hosts=sshd.known_hosts, home=home) + address)
        return file

    return SimpleNamespace(write=write, sshd=sshd, account=account)


async def enter(command="echo in", **settings):
    async with await Login(Cluster(scheduler="slurm", host="target", **settings)).connect() as connection:
        return (await connection.run(command)).stdout


async def both_get_in(file):
    argv = ["ssh", "-oBatchMode=yes", "-F", file, "target", "echo in"]
    theirs = await asyncio.to_thread(subprocess.run, argv, capture_output=True, text=True, input="")
    assert theirs.stdout == "in\n", theirs.stderr
    assert await enter() == "in\n"


@pytest.mark.parametrize("case", CASES)
async def test_what_ssh_accepts_is_accepted(site, case):
    await both_get_in(site.write(CASES[case]))


@pytest.mark.parametrize("case", WITH_AGENT)
async def test_what_ssh_accepts_with_an_agent_is_accepted(site, home, agent, case):
    agent(home / "rsa")
    (home / "rsa").unlink()
    await both_get_in(site.write(WITH_AGENT[case]))


async def test_the_system_wide_config_and_known_hosts_are_read(site, home, monkeypatch):
    system = site.write(f"{KEY}GlobalKnownHostsFile {{hosts}}\n", home / "system")
    monkeypatch.setattr(route, "SYSTEM_CONFIG", str(system))
    (home / ".ssh/config").write_text("Host other\nUser nobody\n")
    assert await enter() == "in\n"


async def test_key_and_known_hosts_reach_a_jump_host(site):
    with Relay(site.sshd.port) as jump:
        site.write(f"Host target\nProxyJump gateway:{jump.port}\n")
        assert await enter(key=str(site.account.key), known_hosts=str(site.sshd.known_hosts)) == "in\n"
        assert jump.connections == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Colour blue\n", "Bad configuration option: colour"),
        (f"{KEY}ProxyCommand sh -c 'echo no ticket >&2'\n", "`ProxyCommand` said: no ticket"),
    ],
)
async def test_a_fault_in_the_config_is_told_in_its_own_words(site, text, words):
    site.write(text)
    with pytest.raises(SshError, match=words):
        await enter()


async def test_ssh_is_needed_only_to_read_a_config(site, servers, monkeypatch):
    site.write("")
    monkeypatch.setenv("PATH", "/nonexistent")
    with pytest.raises(SshError, match="install the OpenSSH client"):
        await enter()
    (await Login(Cluster(**servers.table("slurm", ssh_config="none"))).connect()).close()
