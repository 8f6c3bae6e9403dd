"""Settings that change while jobs are unfinished, and giving a site up."""

from tests.support import until
from tests.support.commands import command, refusal_to_start


def with_alpha(r, **changes):
    return r.settings["clusters"] | {"alpha": r.settings["clusters"]["alpha"] | changes}


async def test_jobs_are_followed_in_the_old_spool_until_it_has_none(sites):
    async with sites() as r:
        await r.job("old", gated=True)
        await r.events.reaches("old", "running")
        await r.worker.stop()
        clusters = with_alpha(r, spool="~/other-spool")
        checked = await command(r.write_config(clusters=clusters), "check", "alpha")
        assert checked.status == 1
        assert "1 unfinished job (old)" in checked.out

        await r.start_worker(clusters=clusters)
        r.release("old")
        await r.events.reaches("old", "completed")
        home = r.accounts["alpha"].home
        await until(lambda: list(home.glob("other-spool/*/jobs")), "the new spool to be taken up")
        assert (await r.run("true")).state == "completed"
        assert len(list(home.glob("other-spool/*/jobs/*"))) == 1


async def test_another_login_is_not_taken_for_the_one_that_has_the_jobs(sites, servers):
    async with sites() as r:
        await r.job("job", gated=True)
        await r.events.reaches("job", "running")
        await r.worker.stop()
        clusters = r.settings["clusters"] | {"alpha": servers.table("slurm")}
        await r.start_worker(clusters=clusters)

        def causes():
            return " ".join(event["cause"] for event in r.events.matching(site="alpha", health="down"))

        # The missing spool may be noticed first, but it must not hide the reason why it is missing.
        await until(lambda: "1 unfinished job (job) went to" in causes(), "the site to name its job")
        assert (await command(r.write_config(clusters=clusters), "check", "alpha")).status == 1
        await r.worker.stop()

        await r.start_worker()
        r.release("job")
        await r.events.reaches("job", "completed")


async def test_a_cluster_that_has_jobs_can_be_removed_only_once_it_is_given_up(sites, database):
    async with sites(database=database) as r:
        await r.job("parent", gated=True)
        await r.job("running", gated=True, cluster="beta")
        await r.job("array", hold=True, cluster="beta", array={"start": 1, "end": 2})
        await r.job("waiting", cluster="beta", after=[{"job_id": "parent"}])
        await r.job("rescue", after=[{"job_id": "running", "on": "ended"}])
        await r.events.reaches("running", "running")
        await r.events.reaches("array", "held")
        await r.worker.stop()
        clusters = {"alpha": r.settings["clusters"]["alpha"]}
        config = r.write_config(clusters=clusters)
        words = "the settings no longer have beta for 3 unfinished jobs"
        assert words in await refusal_to_start(config)
        checked = await command(config, "check")
        assert (checked.status, words in checked.out) == (1, True)

        assert (await command(config, "give-up", "betta", "--yes")).status == 1
        assert "add --yes" in (await command(config, "give-up", "beta")).err
        assert "2 lost, 1 rejected" in (await command(config, "give-up", "beta", "--yes")).out
        await r.start_worker(clusters=clusters)
        r.release("parent", "running")
        ends = {"running": "lost", "array": "lost", "waiting": "rejected", "rescue": "completed"}
        assert {job_id: (await r.end(job_id)).state for job_id in ends} == ends
        assert (await r.client.get("array")).tasks == {"lost": 2}
        (entry,) = await r.client.audit(job_id="array")
        assert (entry.request, entry.jobs, entry.via) == ({"type": "give-up", "site": "beta"}, 3, "database")
        r.accounts["beta"].run('qdel -u "$USER"')


async def test_a_site_that_was_given_up_beside_a_worker_starts_none_of_its_lost_jobs(sites):
    async with sites() as r:
        await r.job("held", hold=True)
        native_id = (await r.events.reaches("held", "held"))["native_id"]
        r.cut_off("alpha")
        assert "1 lost" in (await command(r.config_file, "give-up", "alpha", "--yes")).out
        await r.events.reaches("held", "lost")

        r.relays["alpha"].accept()
        await until(lambda: r.spool_files("alpha", "jobs/*/closed"), "the job to be kept from starting")
        r.accounts["alpha"].run(f"scontrol release {native_id}")
        assert (await r.run("true")).state == "completed"
        await until(lambda: not r.accounts["alpha"].run("squeue --me -h", check=True).stdout)
        assert r.runs("held") == 0


async def test_a_job_runs_beside_its_inputs_although_workdir_root_has_changed(sites):
    async with sites() as r:
        refusal = "echo 'sbatch: error: Batch job submission failed: Resource temporarily unavailable' >&2"
        with r.accounts["alpha"].shim("sbatch", f"{refusal}; exit 1"):
            await r.submit("cat input", "staged", inputs=[{"path": "input", "text": "here"}])
            await r.submit("true", "plain", env={"TOKEN": "only-while-submitted"})
            for job_id in ("staged", "plain"):
                await r.events.reaches(job_id, "waiting")
            await r.worker.stop()
        # A job that waits may leave for another site, so its variables do not stay in this spool.
        assert await r.sh("grep -rl only-while-submitted .hpc-broker || true") == ""
        await r.start_worker(clusters=with_alpha(r, workdir_root="~/elsewhere"))
        staged = await r.end("staged")
        assert (staged.state, await r.read(staged)) == ("completed", "here")
        assert "/elsewhere/" in (await r.end("plain")).workdir
