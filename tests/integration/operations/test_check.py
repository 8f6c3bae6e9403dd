"""`hpc-broker check`, on set-ups that work and on each way of getting one wrong."""

import secrets

import pytest

from broker.database import schema
from broker.database.engine import open_database
from sandbox import ports
from tests.integration.database import rows
from tests.support.commands import command, write_config

ABSENT = 'echo "not found" >&2; exit 127'


@pytest.fixture(scope="module")
def accounts(servers):
    """Both schedulers are installed on this machine, so each login is kept from the other's commands."""
    slurm, sge = servers.account("slurm", "c"), servers.account("sge", "c")
    with slurm.shim("qconf", ABSENT), slurm.shim("qstat", ABSENT), sge.shim("sbatch", ABSENT):
        yield slurm, sge


@pytest.fixture(scope="module")
def amqp_url(servers):
    url = servers.box.rabbitmq.add_vhost(name := f"check{secrets.token_hex(4)}")
    yield url
    servers.box.rabbitmq.delete_vhost(name)


@pytest.fixture
def check(amqp_url, tmp_path):
    """Returns what is not in order: the detail and remedy by subject and check."""

    async def run(*words, **settings):
        defaults = {"amqp_url": amqp_url, "database_url": f"sqlite:///{tmp_path}/broker.db"}
        result = await command(write_config(tmp_path, **defaults | settings), "check", "--json", *words)
        assert not result.err
        run.findings = result.lines
        wrong = [one for one in result.lines if one["result"] != "ok"]
        assert result.status == any(one["result"] == "failed" for one in wrong)
        return {
            (one["subject"].removeprefix("cluster "), one["check"]): f"{one['detail']} | {one['remedy']}"
            for one in wrong
        }

    return run


def expect(found, wanted):
    assert found.keys() == wanted.keys(), found
    for key, words in wanted.items():
        assert all(word in found[key] for word in words), found[key]


async def test_a_sound_set_up_passes_and_keeps_no_trace(check, servers, accounts, tmp_path):
    clusters = {
        name: servers.table(name, account) for name, account in zip(("slurm", "sge"), accounts, strict=True)
    }
    (tmp_path / "files").mkdir()
    assert await check("--job", clusters=clusters, stores={"results": {"url": str(tmp_path / "files")}}) == {}
    details = {(one["subject"], one["check"]): one["detail"] for one in check.findings}
    assert details["cluster slurm", "scheduler"].startswith("Slurm 2")
    assert details["cluster sge", "scheduler"].startswith("Grid Engine")
    assert all("compute nodes share the spool" in details[f"cluster {name}", "job"] for name in clusters)
    assert all("has the usage" in details[f"cluster {name}", "accounting"] for name in clusters)
    assert all("queues: 2" in details[f"cluster {name}", "inventory"] for name in clusters)
    assert "written" in details["file stores", "results"]
    assert not (tmp_path / "broker.db").exists()
    for account in accounts:
        assert account.run("find .hpc-broker hpc-jobs -mindepth 1").stdout == ""


async def test_each_fault_of_a_cluster_is_named_with_its_remedy(check, servers, accounts, tmp_path):
    slurm, sge = accounts
    (tmp_path / "known_hosts").touch()
    (down := slurm.shims / "down").mkdir(exist_ok=True)
    (down / "squeue").write_text("#!/bin/sh\necho 'Unable to contact slurm controller' >&2; exit 1\n")
    (down / "squeue").chmod(0o755)
    changes = {
        "closed": {"port": ports.reserve()},
        "stranger": {"known_hosts": str(tmp_path / "known_hosts")},
        "wrong-key": {"key": str(sge.key)},
        "setup": {"setup": "echo no such module; false"},
        "not-pbs": {"scheduler": "pbs"},
        "down": {"setup": f"PATH={down}:$PATH"},
        "folders": {"spool": "/dev/null/spool", "workdir_root": "/dev/null/jobs"},
    }
    clusters = {name: servers.table("slurm", slurm, **change) for name, change in changes.items()}
    clusters["not-slurm"] = servers.table("sge", sge, scheduler="slurm")
    expect(
        await check("--job", clusters=clusters, stores={"gone": {"url": "/dev/null/files"}}),
        {
            ("closed", "login"): ["cannot connect", "`ssh -p"],
            ("stranger", "login"): ["host key", "known_hosts"],
            ("wrong-key", "login"): ["login refused"],
            ("setup", "setup"): ["no such module", "clusters.setup.setup"],
            ("not-pbs", "scheduler"): ["say pbs, but this is Slurm", 'clusters.not-pbs.scheduler = "slurm"'],
            ("not-slurm", "scheduler"): ["this is Grid Engine", 'scheduler = "sge"'],
            ("down", "scheduler"): ["Unable to contact slurm controller"],
            ("folders", "spool"): ["/dev/null/spool", "clusters.folders.spool"],
            ("folders", "workdir"): ["/dev/null/jobs", "clusters.folders.workdir_root"],
            ("file stores", "gone"): ["[stores.gone]"],
        },
    )


async def test_the_job_shows_what_compute_nodes_cannot_see(check, servers, accounts):
    slurm, _ = accounts
    # The shim goes by the spool's name. The job of "unshared" looks for its spool in the wrong place, that of
    # "slow" does not start in time, and that of "refused" is refused by Slurm.
    sbatch = """case $* in
        *unshared*) for file; do :; done; sed -i s/unshared/elsewhere/g "$file"; exec "$REAL" "$@" ;;
        *slow*) exec "$REAL" --begin=now+600 "$@" ;;
        *refused*) SBATCH_PARTITION=nowhere exec "$REAL" "$@" ;;
        *) exec "$REAL" "$@" ;;
    esac"""
    clusters = {
        name: servers.table("slurm", slurm, spool=f"~/{name}", grace_period=1)
        for name in ("unshared", "slow", "refused")
    }
    with slurm.shim("sbatch", sbatch):
        found = await check("unshared", "refused", "--job", clusters=clusters)
        found |= await check("slow", "--job", "--wait", "1s", clusters=clusters)
    expect(
        found,
        {
            ("unshared", "job"): ["left no record", "clusters.unshared.spool"],
            ("slow", "job"): ["was cancelled", "--wait"],
            ("refused", "job"): ["partition", "--queue"],
        },
    )
    assert slurm.run(f"squeue -h -t PD -j {found['slow', 'job'].split()[0]}").stdout == ""


async def test_the_job_shows_output_that_cannot_be_read(check, servers, accounts):
    _, sge = accounts
    edits = {
        "poll": ("qstat", "s/<state>hqw/<state>garbled/"),
        "accounting": ("qacct", "s/^ru_wallclock.*/ru_wallclock garbled/"),
        "inventory": ("qhost", "s/name=.slots.>[0-9]*/&garbled/"),
        "version": ("qconf", "1s/8.1.9/8.1.90/"),
    }
    for name, (program, edit) in edits.items():
        (folder := sge.shims / name).mkdir(exist_ok=True)
        with sge.shim(program, f'"$REAL" "$@" | sed \'{edit}\'') as shim:
            shim.rename(folder / program)
    clusters = {name: servers.table("sge", sge, setup=f"PATH={sge.shims / name}:$PATH") for name in edits}
    expect(
        await check("--job", clusters=clusters),
        {
            ("poll", "job"): ["cannot read", "state=garbled"],
            ("accounting", "job"): ["cannot read", "ru_wallclock=garbled"],
            ("inventory", "inventory"): ["cannot read", "garbled"],
            ("version", "version"): ["not been tried on Grid Engine (SGE 8.1.90)"],
        },
    )
    assert sge.run("qstat").stdout == ""


async def test_each_fault_of_the_servers_is_named_with_its_remedy(check, servers):
    rabbitmq = servers.box.rabbitmq
    postgres, closed = servers.new_postgres_url(), ports.reserve()
    none = {("settings", "clusters"): ["there are none"]}
    for amqp_url, database_url, amqp_words, store_words in (
        (rabbitmq.url_for(rabbitmq.user, "wrong"), f"{postgres}x", "refused the login", "does not exist"),
        (
            f"{rabbitmq.url}nowhere",
            "sqlite:////dev/null/broker.db",
            "no such virtual host",
            "cannot write in",
        ),
        (f"amqp://127.0.0.1:{closed}/", f"postgresql://127.0.0.1:{closed}/x", str(closed), str(closed)),
    ):
        wanted = {("RabbitMQ", "connection"): [amqp_words], ("database", "connection"): [store_words]}
        expect(await check(amqp_url=amqp_url, database_url=database_url), none | wanted)

    database = open_database(postgres)
    await database.write(schema.migrate)
    await database.write(rows.add, [rows.job("one"), rows.job("two")])
    await database.close()
    powerless = rabbitmq.add_user(f"u{secrets.token_hex(4)}", configure="^$")
    expect(
        await check(amqp_url=powerless, database_url=postgres),
        none
        | {
            ("RabbitMQ", "queues"): ["hpc-broker permissions"],
            ("jobs", "site"): ["alpha for 2 unfinished jobs", "hpc-broker give-up alpha"],
        },
    )


async def test_one_login_under_two_names_is_found_out(check, servers, accounts, tmp_path):
    table = servers.table("slurm", accounts[0])
    (tmp_path / "ssh").write_text(f"Host *\n  User {(user := table.pop('user'))}\n")
    tenants = {name: {"amqp_users": [name], "clusters": ["alpha"]} for name in ("a", "b")}
    tenants["b"]["logins"] = {"alpha": {"user": user}}
    expect(
        await check(clusters={"alpha": table | {"ssh_config": str(tmp_path / "ssh")}}, tenants=tenants),
        {("settings", "logins"): [f"a and b both log in as {user}"]},
    )
