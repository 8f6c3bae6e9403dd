"""`interactive = true` and `hpc-broker login`, against PAM with one-time passwords."""

import asyncio
import os
import pty
import re
import sys
import termios

import msgspec
import pytest

from broker.config import Cluster
from broker.database import leases, schema
from broker.database.engine import open_database
from broker.messages.states import Refusal
from broker.ssh import relayed_login
from broker.ssh.pool import ShellPool
from broker.ssh.relayed_login import BeginLogin, CancelLogin, RelayedLogin
from broker.ssh.sftp import SharedSftp
from sandbox.relay import Relay
from tests.support import until


async def start(r, *words, stdin):
    argv = (sys.executable, "-m", "broker.cli", "--config", str(r.config_file), *words)
    pipe = asyncio.subprocess.PIPE
    return await asyncio.create_subprocess_exec(
        *argv, stdin=stdin, stdout=pipe, stderr=asyncio.subprocess.STDOUT
    )


async def piped(r, *words, answers):
    child = await start(r, *words, stdin=asyncio.subprocess.PIPE)
    out, _ = await child.communicate("".join(f"{answer}\r\n" for answer in answers).encode())
    return child.returncode, out.decode()


async def health(r, wanted):
    async def reached():
        return (await r.client.clusters())[0].health == wanted

    await until(reached, f"the health {wanted}")


async def test_one_login_carries_jobs_and_files_and_the_next_picks_jobs_up(rig, centre, home):
    site = centre(second_factor=True, extra_conf="MaxSessions 1")
    codes = [site.sshd.one_time_password(site.account) for _ in range(3)]
    (home / "store").mkdir()
    (home / "store/shared").write_text("data" * 1000)
    table = site.table | {"cache": {"min_file_size": "1K"}}
    with Relay(site.sshd.port) as relay:
        r = await rig({"slurm": table | {"port": relay.port}}, stores={"s": {"url": str(home / "store")}})
        await r.events.first(type="cluster.health", health="login_needed")
        files = {
            "inputs": [{"path": "in", "store": "s", "key": "shared"}],
            "outputs": [{"glob": "out", "store": "s"}],
        }
        job_ids = [await r.submit("cp in out", **files) for _ in range(3)]
        held = await r.submit("until [ -e go ]; do sleep 0.2; done; touch ended")
        assert "hpc-broker login" in (await r.client.get(held)).message
        assert relay.connections == 0

        status, out = await piped(r, "login", "slurm", answers=["000000", codes[0]])
        assert (status, out.count("One-time password"), out.splitlines()[-1]) == (0, 2, "Logged in to slurm.")
        assert "Authorised use only" in out
        assert {(await r.end(job_id)).state for job_id in job_ids} == {"completed"}
        assert [(home / "store" / job_id / "out").read_text() for job_id in job_ids] == ["data" * 1000] * 3
        workdir = (await r.status_when(held, lambda status: status.state == "running")).workdir
        assert relay.connections == 1

        relay.cut()
        await health(r, "login_needed")
        site.account.run(f"cd {workdir}; touch go; until [ -e ended ]; do sleep 0.1; done", check=True)
        assert relay.connections == 1

        keyboard, terminal = pty.openpty()
        child = await start(r, "login", "slurm", stdin=terminal)
        await child.stdout.readuntil(b"One-time password")
        assert not termios.tcgetattr(terminal)[3] & termios.ECHO
        os.write(keyboard, f"{codes[1]}\n".encode())
        assert await child.wait() == 0
        assert termios.tcgetattr(terminal)[3] & termios.ECHO
        os.close(keyboard)
        os.close(terminal)
        assert (await r.end(held)).state == "completed"

        status, out = await piped(r, "check", "--login", answers=codes[2:])
        assert "files can be moved" in out and "can be written" in out, out
    kept = b"".join(file.read_bytes() for file in r.dir.iterdir())
    # The microseconds of a timestamp have six digits too, and may equal a code by chance.
    assert not [code for code in codes if re.search(rb"(?<!\d\.)" + code.encode(), kept)]


async def test_the_site_stays_with_its_worker_through_a_restart_of_its_services(rig, centre):
    site = centre(second_factor=True)
    r = await rig({"slurm": site.table}, database="postgres", workers=2)
    await r.events.first(type="cluster.health", health="login_needed")
    assert (await piped(r, "login", "slurm", answers=[site.sshd.one_time_password(site.account)]))[0] == 0
    database = open_database(r.settings["database_url"])
    try:
        holder = (await database.read(leases.holders))["slurm"]
        await database.write(leases.interrupt, "slurm")
        assert (await r.run()).state == "completed"
        assert (await database.read(leases.holders))["slurm"] == holder
    finally:
        await database.close()
    assert site.sshd.logins() == 1


async def test_a_pinned_lease_is_not_shared_out_and_comes_back_after_an_outage(home):
    database, sites = open_database(f"sqlite:///{home}/broker.db"), ["a", "b"]
    await database.write(schema.migrate)

    async def renew(worker, pinned=(), ended=(), lifetime=60):
        found = await database.write(leases.renew, worker, [sites], lifetime, ended, pinned)
        return found, sorted(lease.name for lease in found.held)

    await renew("first")
    await renew("second")
    assert (await renew("first"))[0].surplus == ["b"]
    found, _ = await renew("first", pinned=sites)
    assert not found.surplus
    restarted, names = await renew("first", pinned=sites, ended=found.held)
    assert names == sites and not set(restarted.held) & set(found.held)

    await renew("first", pinned=sites, lifetime=-1)
    taken, names = await renew("second")
    assert names == sites
    assert (await renew("first", pinned=sites))[1] == []
    assert (await renew("second", pinned=["a"]))[0].surplus == ["b"]
    ended = [lease for lease in taken.held if lease.name == "b"]
    assert (await renew("second", pinned=["a"], ended=ended))[1] == ["a"]
    found, names = await renew("first", pinned=sites)
    assert (names, found.superseded) == (["b"], ["a"])
    await database.close()


async def test_answers_are_readable_only_by_the_login_that_asked(centre, monkeypatch):
    monkeypatch.setattr(relayed_login, "_REPLY_WITHIN", 60)  # Or a slow step is answered with "still busy".
    site = centre(second_factor=True)
    shells = ShellPool(Cluster(**site.table), "")
    worker, code = RelayedLogin("c", shells), site.sshd.one_time_password(site.account)
    old = await worker.begin("", BeginLogin("abandoned"))
    step = await worker.begin("", BeginLogin("new"))
    assert worker.binds_site and step.public_key != old.public_key

    with pytest.raises(Refusal, match="another login has begun"):
        await worker.answer("", relayed_login.answer("abandoned", old, [code]))
    with pytest.raises(Refusal, match="not encrypted for this login"):
        await worker.answer("", relayed_login.answer("new", old, [code]))
    message = relayed_login.answer("new", step, [code])
    assert code.encode() not in msgspec.msgpack.encode(message)
    assert len(message.encrypted) == len(relayed_login.answer("new", step, [code * 9]).encrypted)
    for _ in range(2):
        assert (await worker.answer("", message)).done
    assert (await worker.begin("", BeginLogin("later"))).was_logged_in

    shells.close()
    await shells.lost()
    await worker.begin("", BeginLogin("cancelled"))
    await worker.cancel("", CancelLogin("cancelled"))
    await until(lambda: not worker.binds_site)


async def test_transfers_that_never_pause_still_let_commands_have_the_only_session(centre):
    site = centre(second_factor=True, extra_conf="MaxSessions 1")
    shells = ShellPool(Cluster(**site.table), "")
    shared, done = SharedSftp(shells), {"files": 0, "commands": 0}

    async def operator(_challenge):
        return [site.sshd.one_time_password(site.account)]

    async def move_files():
        while min(done.values()) < 12:
            async with shared.use() as session:
                assert await session.light.isdir(".")
            done["files"] += 1

    async def run_commands():
        while min(done.values()) < 12:
            async with shells.shell() as shell:
                assert (await shell.run("true", 30)).status == 0
            done["commands"] += 1

    await shells.log_in(operator)
    await asyncio.wait_for(asyncio.gather(*(work() for work in (move_files, run_commands) * 3)), 60)
    assert site.sshd.logins() == 1
    shared.close()
    shells.close()
