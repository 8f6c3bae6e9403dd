"""A wipe must leave a working scheduler, or the chaos run waits for jobs that can never start."""

from sandbox import Sandbox
from tests.faults.chaos import wipes


def test_slurm_runs_a_job_with_the_id_of_one_that_ended_during_a_wipe():
    with Sandbox.temporary({"slurm": {"accounting": False, "nodes": 1}}) as box:
        slurm = box.start("slurm").slurm
        account, site = slurm.account, wipes.Site(slurm, slurm.account)
        script = "#!/bin/sh\ntouch began\nuntil [ -e go ]; do sleep 0.1; done\n"
        old_id = int(account.run("sbatch --parsable", script, check=True).stdout)
        wipes.wait((account.home / "began").exists, "the first job")
        slurm.stop_controller()
        account.run("touch go", check=True)
        wipes.wait(lambda: not list(slurm.dir.glob("spool/*/job*/slurm_script")), "the first job to end")

        site.wipe(old_id)

        assert int(account.run("sbatch --parsable --wrap 'touch ran'", check=True).stdout) == old_id
        wipes.wait((account.home / "ran").exists, "the second job", 30)
