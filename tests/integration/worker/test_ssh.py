"""Logins as real sites have them."""

import asyncio
import os
import shutil
import subprocess

import pytest

from sandbox.relay import Relay
from sandbox.sshd import Sshd
from tests.support import QUICK, until


def new_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path


async def test_jobs_run_on_a_noisy_tcsh_account(rig, servers):
    account = servers.account("slurm", "c", shell="tcsh", noisy=True)
    setup = "echo 'Submitted batch job 1'; printf '\\377 no newline'; export FROM_SETUP=yes"
    r = await rig({"slurm": servers.table("slurm", account, setup=setup)})
    end = await r.run('echo "$A $FROM_SETUP"; exit 4', env={"A": "!a\n'b'"})

    assert (end.state, end.exit_code, await r.read(end)) == ("failed", 4, "!a\n'b' yes\n")


async def test_a_login_can_use_an_agent_a_certificate_an_ssh_config_and_a_jump_host(rig, servers, tmp_path):
    sshd, account, table = servers.cluster("slurm").sshd, servers.account("slurm"), servers.table("slurm")
    (tmp_path / ".ssh").mkdir()
    shutil.copy(sshd.known_hosts, tmp_path / ".ssh/known_hosts")
    with Relay(sshd.port) as jump:
        hosts = sshd.known_hosts.read_text()
        (tmp_path / ".ssh/known_hosts").write_text(hosts + hosts.replace(f":{sshd.port}", f":{jump.port}"))
        (tmp_path / ".ssh/config").write_text(
            f"Host inner\n ProxyJump gateway\nHost gateway\n Port {jump.port}\n"
            f"Host alias inner gateway\n HostName {sshd.host}\n Port {sshd.port}\n User {account.user}\n"
            f" IdentityFile {account.key}\n IdentitiesOnly yes\n"
        )
        socket = tmp_path / "agent"
        env = os.environ | {"HOME": str(tmp_path), "SSH_AUTH_SOCK": str(socket)}
        agent = subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL)
        try:
            await until(socket.exists)
            subprocess.run(["ssh-add", "-q", "-"], input=account.key.read_bytes(), env=env, check=True)
            clusters = {
                "agent": {key: value for key, value in table.items() if key != "key"},
                "certificate": table | {"key": str(sshd.certified_key(account))},
                "alias": {"scheduler": "slurm", "host": "alias"} | QUICK,
                "jump": {"scheduler": "slurm", "host": "inner"} | QUICK,
            }
            r = await rig(clusters, workers=0)
            await r.start_worker(env)
            ends = await asyncio.gather(*(r.run(cluster=name) for name in clusters))
        finally:
            agent.terminate()
            agent.wait()

        assert [end.state for end in ends] == ["completed"] * 4
        assert jump.connections == 1


async def test_an_unknown_or_changed_host_key_stops_the_site(rig, servers, tmp_path):
    sshd, account = servers.cluster("slurm").sshd, servers.account("slurm")
    other = new_key(tmp_path / "other").with_suffix(".pub").read_text()
    files = {"unknown": "", "changed": f"[{sshd.host}]:{sshd.port} {other}"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    logins = sshd.logins(account)
    r = await rig({name: servers.table("slurm", known_hosts=str(tmp_path / name)) for name in files})

    for name in files:
        assert (
            "host key" in (await r.events.first(type="cluster.health", cluster=name, health="down"))["cause"]
        )
    assert sshd.logins(account) == logins


async def test_a_refused_login_pauses_the_site_until_the_key_is_renewed(rig, servers, tmp_path):
    sshd, account, key = servers.cluster("slurm").sshd, servers.account("slurm"), new_key(tmp_path / "key")
    with Relay(sshd.port) as relay:
        hosts = tmp_path / "hosts"
        hosts.write_text(sshd.known_hosts.read_text().replace(f":{sshd.port}", f":{relay.port}"))
        r = await rig(
            {"slurm": servers.table("slurm", key=str(key), port=relay.port, known_hosts=str(hosts))}
        )
        await r.events.first(type="cluster.health", health="down")
        job_ids = [await r.submit() for _ in range(10)]
        assert "login refused" in (await r.client.get(job_ids[0])).message
        assert relay.connections == 1

        key.with_suffix(".pub").unlink()
        shutil.copy(account.key, tmp_path / "renewed")
        (tmp_path / "renewed").replace(key)
        assert {(await r.end(job_id)).state for job_id in job_ids} == {"completed"}
        assert relay.connections == 2


@pytest.fixture
def narrow_sshd(servers):
    """A second way into the cluster, with two sessions to a connection."""
    slurm = servers.cluster("slurm")
    directory = servers.box.dir / f"narrow-{os.getpid()}"
    with Sshd(directory, slurm.env, extra_conf="MaxSessions 2") as sshd:
        yield sshd
    shutil.rmtree(directory)


async def test_a_burst_gets_through_an_sshd_that_refuses_channels(rig, servers, narrow_sshd):
    servers.cluster("slurm").account  # noqa: B018 (enrols the user in accounting)
    account = narrow_sshd.account()
    login = {"port": narrow_sshd.port, "known_hosts": str(narrow_sshd.known_hosts)}
    r = await rig({"slurm": servers.table("slurm", account, **login)})
    await r.client.submit_many({f"j{n}": {"script": "true", "cluster": "slurm"} for n in range(30)})

    assert {(await r.end(f"j{n}")).state for n in range(30)} == {"completed"}
    assert narrow_sshd.logins() == 1


async def test_a_command_that_hangs_is_ended_at_its_time_limit(rig, servers):
    account = servers.account("slurm")
    hung = account.home / "hung-squeue"
    with account.shim("squeue", f"echo $$ >>{hung}; exec sleep 600"):
        r = await rig({"slurm": servers.table("slurm", query_timeout=2)})
        # On a busy machine another command may be the first to miss so short a limit.
        first = (await until(lambda: hung.exists() and hung.read_text(), "squeue to hang")).split()[0]

        def causes():
            return str([event["cause"] for event in r.events.matching(type="cluster.health", health="down")])

        await until(lambda: "no answer within 2 s" in causes(), "the site to be down")

    assert (await r.run()).state == "completed"
    await until(lambda: account.run(f"kill -0 {first}").returncode, "the hung command to be gone")
