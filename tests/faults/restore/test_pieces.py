"""A restore that loses some of the pieces in which an array was sent."""

import pytest

from tests.faults.restore.backups import back_up, restore
from tests.support import GATE, until

pytestmark = pytest.mark.slow


async def test_a_restore_runs_no_task_of_an_array_in_pieces_twice(sites):
    async with sites() as r:
        log, gate = r.dir / "runs", GATE.replace("-e go", f'-e "{r.dir}/sweep.go"')
        # The QOS lets two tasks be queued, and the indexes are past MaxArraySize.
        header = "#!/bin/sh\n#SBATCH --array=20001-20007 --qos=tiny --time=5\n"
        script = f"echo $SLURM_ARRAY_TASK_ID >>{log}\n[ $SLURM_ARRAY_TASK_ID -gt 20003 ] || exit 0\n{gate}"
        await r.submit(header + script, "sweep", hold=True)
        await r.events.reaches("sweep", "held")
        backup = await back_up(r)

        await r.client.release("sweep")
        await until(lambda: log.exists() and len(log.read_text().split()) == 5, "the later pieces", 90)
        await r.worker.stop()
        await restore(r, backup)
        await r.start_worker()
        r.release("sweep")

        assert (await r.end("sweep", 90)).tasks == {"completed": 7}
        assert sorted(map(int, log.read_text().split())) == list(range(20001, 20008))
