"""Certificates, passphrases, several nodes, and sites that turn us away or restrict us."""

import asyncio
import re
import shutil
import subprocess
import time

import pytest

from broker import config
from broker.config import Cluster
from broker.ssh import hops, pool
from broker.ssh.login import Login, SshError
from broker.ssh.pool import ShellPool
from sandbox.relay import Relay
from tests.support import until
from tests.support.commands import command, write_config


async def enter(login):
    (await login.connect()).close()


async def echo(shells, script="say in"):
    async with shells.shell() as shell:
        return (await shell.run(script, 30)).frames[0].kind


async def findings(servers, home, table, **settings):
    """What `check` says about the cluster, by check."""
    settings |= {"amqp_url": servers.amqp_url, "database_url": f"sqlite:///{home}/broker.db"}
    file = write_config(home, namespace="logins", clusters={"c": table}, **settings)
    lines = [
        line for line in (await command(file, "check", "--json")).lines if line["subject"] == "cluster c"
    ]
    return {line["check"]: f"{line['result']}: {line['detail']}" for line in lines}, lines


async def test_each_connection_gets_a_certificate_and_stays_when_that_expires(centre):
    site = centre(certificate_seconds=600)
    shells = ShellPool(Cluster(**site.table), "")
    assert await echo(shells) == "in"
    expired = [word.replace("-1m:+600s", "-2m:-1m") for word in site.table["before_login"]]
    subprocess.run(expired, check=True)
    with pytest.raises(SshError, match="login refused"):
        await enter(Login(Cluster(**site.table | {"before_login": []})))
    assert "expired" in site.sshd.log.read_text()

    assert await echo(shells) == "in"
    assert site.sshd.logins() == 1
    await enter(shells.connection.login)
    shells.close()


async def test_a_failing_before_login_shows_in_the_health_and_is_retried(rig, centre, home):
    site = centre(certificate_seconds=600)
    script = f'echo "$HPC_BROKER_LOGIN_USER" >>{home}/calls; echo secret; cat {home}/token >/dev/null && "$@"'
    r = await rig(
        {"slurm": site.table | {"before_login": ["sh", "-c", script, "sh", *site.table["before_login"]]}}
    )
    job_id = await r.submit()
    cause = (await r.events.first(type="cluster.health", health="down"))["cause"]
    assert re.fullmatch("`before_login` failed: sh ended with status 1: cat: .*token: No such file.*", cause)
    assert site.sshd.logins() == 0

    (home / "token").touch()
    assert (await r.end(job_id)).state == "completed"
    calls = (home / "calls").read_text().split()
    assert set(calls) == {site.account.user} and len(calls) <= 4


async def test_before_login_is_killed_at_its_time_limit_and_not_run_again_at_once(servers, home, monkeypatch):
    program = ["sh", "-c", f"sleep 60 & echo $! >>{home}/pids; wait"]
    login = Login(Cluster(**servers.table("slurm", before_login=program, before_login_timeout=0.5)))
    pids, popen = home / "pids", subprocess.Popen
    pids.touch()

    def started(*arguments, **options):
        """The time limit begins when this returns, so it cannot strike before the program has a child."""
        process = popen(*arguments, **options)
        while not pids.read_text() and process.poll() is None:
            time.sleep(0.01)
        return process

    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", started)
        for _ in range(2):
            with pytest.raises(SshError, match=r"did not end within 0\.5 s"):
                await login.connect()
    (pid,) = pids.read_text().split()
    state = ["ps", "-o", "stat=", "-p", pid]
    await until(lambda: subprocess.run(state, capture_output=True).stdout[:1] in (b"", b"Z"))


async def test_fresh_certificates_that_are_refused_do_not_shorten_the_pause(centre):
    site = centre(certificate_seconds=60, extra_conf="DenyUsers *")
    with Relay(site.sshd.port) as relay:
        logins = [Login(Cluster(**site.table | {"port": relay.port})) for _ in range(2)]
        for login in logins * 3:
            with pytest.raises(SshError, match="login refused"):
                await login.connect()
        assert relay.connections == 2


def test_a_tenants_login_overrides_the_clusters_way_in():
    cluster = {"scheduler": "slurm", "host": "h", "before_login": ["fetch"], "interactive": True}
    logins = {"a": {"before_login": ["own"], "interactive": False}, "b": {}}
    tenants = {
        name: {"amqp_users": [], "clusters": ["c"], "logins": {"c": {"user": name} | login}}
        for name, login in logins.items()
    }
    sites = config.parse({"clusters": {"c": cluster}, "tenants": tenants}).sites()
    assert [(s.settings.before_login, s.settings.interactive) for s in sites] == [
        (["own"], False),
        (["fetch"], True),
    ]


async def test_a_key_with_a_passphrase_is_opened_by_a_file_or_found_in_the_agent(servers, home, agent):
    sshd, account = servers.cluster("slurm").sshd, servers.account("slurm")
    key, phrase = shutil.copy(account.key, home / "key"), home / "phrase"
    subprocess.run(
        ["ssh-keygen", "-qp", "-a", "2", "-N", "sésame ", "-f", key], check=True, capture_output=True
    )
    with Relay(sshd.port) as relay:
        table = servers.table("slurm", key=str(key), port=relay.port)
        with pytest.raises(SshError, match="add it to an agent or set `passphrase_file`"):
            await enter(Login(Cluster(**table)))
        phrase.write_text("wrong\n")
        login = Login(Cluster(**table, passphrase_file=str(phrase)))
        with pytest.raises(SshError, match="Incorrect passphrase"):
            await enter(login)
        assert relay.connections == 0

        phrase.write_bytes("sésame \r\n".encode("utf-8-sig"))
        await enter(login)
        agent(account.key)
        await enter(Login(Cluster(**table)))


async def test_too_many_authentication_failures_is_a_refusal(centre, home, agent):
    site = centre(extra_conf="MaxAuthTries 2")
    for number in range(3):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", home / f"k{number}"], check=True)
        agent(home / f"k{number}")
    agent(site.account.key)
    with Relay(site.sshd.port) as relay:
        login = Login(Cluster(**site.table | {"port": relay.port, "key": None}))
        for pause in (0.7, 0):  # An outage would be tried again after half a second.
            with pytest.raises(SshError, match=r"login refused: Too many authentication failures.*`key`"):
                await login.connect()
            await asyncio.sleep(pause)
        assert relay.connections == 1
    await enter(Login(Cluster(**site.table)))


async def test_an_account_that_pam_turns_away_is_refused_in_pams_words(centre, home):
    site = centre(second_factor=True, extra_conf="AuthenticationMethods publickey")
    (home / "closed").write_text("Your project has ended.\n")
    (site.sshd.dir / "pam/sshd").write_text(f"account required pam_nologin.so file={home}/closed\n")
    with Relay(site.sshd.port) as relay:
        login = Login(Cluster(**site.table | {"port": relay.port, "interactive": False}))
        for pause in (0.7, 0):
            with pytest.raises(SshError, match=r"login refused: .*Your project has ended"):
                await login.connect()
            await asyncio.sleep(pause)
        assert relay.connections == 1


async def test_a_second_factor_is_named_unless_the_account_is_exempt(centre):
    site = centre(second_factor=True)
    cluster = Cluster(**site.table | {"interactive": False})
    with pytest.raises(SshError, match=r"One-time password.*set `interactive = true`"):
        await Login(cluster).connect()

    (site.sshd.dir / "pam/sshd").write_text(
        "".join(f"{step} required pam_permit.so\n" for step in ("auth", "account", "session"))
    )
    await enter(Login(cluster))


def aliases(home, sshd, **ports):
    """Settings in which each name is a login node."""
    text = "".join(f"Host {name}\nHostName {sshd.host}\nPort {port}\n" for name, port in ports.items())
    (home / "nodes").write_text(text)
    first, *others = ports
    return {"host": first, "fallback_hosts": others, "ssh_config": str(home / "nodes")}


def without_port(table):
    return {key: value for key, value in table.items() if key != "port"}


async def test_a_running_job_is_followed_from_the_next_login_node(rig, servers, home):
    sshd = servers.cluster("slurm").sshd
    with Relay(sshd.port) as one, Relay(sshd.port) as two:
        nodes = aliases(home, sshd, one=one.port, two=two.port)
        r = await rig({"slurm": without_port(servers.table("slurm", **nodes))})
        job_id = await r.submit("echo ran >>runs; until [ -e go ]; do sleep 0.2; done")
        status = await r.status_when(job_id, lambda status: status.state == "running")
        assert (one.connections, two.connections) == (1, 0)

        one.refuse()
        one.cut()
        await r.open_gate(job_id)
        assert (await r.end(job_id)).state == "completed"
        assert await r.read(status, "runs") == "ran\n"
        _, lines = await findings(servers, home, r.settings["clusters"]["slurm"])
        assert [line["result"] for line in lines if line["check"] == "node"] == ["warning", "ok"]


async def test_nodes_that_hang_have_no_known_key_or_give_no_shell_are_passed_over(centre, home, monkeypatch):
    site, stranger = centre(), centre()
    tried, connect = [], hops.connect

    async def impatient_with_the_hung_node(route, operator):
        tried.append(route[-1].port)
        monkeypatch.setattr(hops, "CONNECT_TIMEOUT", 0.5 if tried[-1] == hung.port else 60)
        return await connect(route, operator)

    monkeypatch.setattr(hops, "connect", impatient_with_the_hung_node)
    with Relay(site.sshd.port) as hung:
        hung.freeze()
        nodes = aliases(
            home, site.sshd, hung=hung.port, unknown=stranger.sshd.port, a=site.sshd.port, b=site.sshd.port
        )
        table = without_port(site.table) | nodes | {"setup": "test -e tried || { touch tried; false; }"}
        shells = ShellPool(Cluster(**table), "")
        with pytest.raises(SshError, match="`setup` line failed"):
            await echo(shells)
        shells._setup_pause.end()
        assert await echo(shells) == "in"
        assert tried == [hung.port, stranger.sshd.port, site.sshd.port, site.sshd.port]
        assert (site.sshd.logins(), stranger.sshd.logins()) == (2, 0)
        shells.close()


async def test_one_session_serves_everyone_in_turn_and_is_renewed(centre):
    site = centre(extra_conf="MaxSessions 1")
    # The `exec` defeats the broker's first way of reading this profile. Its second way needs a new session,
    # so the first must have been closed.
    with (site.account.home / ".profile").open("a") as profile:
        profile.write("exec true\n")
    shells = ShellPool(Cluster(**site.table), "")
    assert set(await asyncio.gather(*(echo(shells, "sleep 0.02; say in") for _ in range(30)))) == {"in"}
    assert shells.profile_problem is None

    await until(lambda: not shells._opening, "sshd to refuse the other sessions")
    async with shells.shell() as old:
        old.opened -= pool.SHELL_LIFETIME
    async with shells.shell() as shell:
        assert shell is not old
    assert site.sshd.logins() == 1
    assert site.sshd.log.read_text().count("no more sessions") < 25
    shells.close()


async def test_a_forced_commands_words_are_in_check_and_in_the_health(rig, servers, centre, home):
    site = centre(extra_conf="ForceCommand echo Command rejected by the automation node")
    r = await rig({"slurm": site.table})
    cause = (await r.events.first(type="cluster.health", health="down"))["cause"]
    assert cause.endswith("forced command; the login node said: Command rejected by the automation node")
    assert (await findings(servers, home, site.table))[0] == {"shell": f"failed: {cause}"}


async def test_a_forced_commands_words_are_kept_when_it_ends_before_a_busy_worker_writes(centre):
    async def busy():
        while True:
            time.sleep(0.03)
            await asyncio.sleep(0)

    shells = ShellPool(Cluster(**centre(extra_conf="ForceCommand echo Not allowed").table), "")
    await shells.connection.log_in(None)
    load = asyncio.create_task(busy())
    try:
        with pytest.raises(SshError, match="the login node said: Not allowed"):
            await echo(shells)
    finally:
        load.cancel()
        shells.close()


async def test_check_tries_sftp_when_there_are_stores(servers, centre, home):
    site, stores = centre(), {"files": {"url": str(home)}}
    assert (await findings(servers, home, site.table, stores=stores))[0]["sftp"].startswith("ok")

    login = site.account.key.with_name("login")
    login.write_text(login.read_text().replace(") exec /usr/lib/openssh/sftp-server", ") exit 1"))
    assert (
        "failed: SFTP does not start" in (await findings(servers, home, site.table, stores=stores))[0]["sftp"]
    )
    assert "sftp" not in (await findings(servers, home, site.table))[0]
