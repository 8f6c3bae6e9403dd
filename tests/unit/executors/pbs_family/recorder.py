"""What the recorder needs to know of PBS and Torque, and what their tests do by hand."""

import shlex
from contextlib import contextmanager

from broker.executors import unreadable
from tests.unit.executors.live import remote_cluster
from tests.unit.executors.recorder import FOLDER, Recorder

LOG_DIR = f"{FOLDER}/logs"


class PbsRecorder(Recorder):
    shebang, log_dir = "#!/bin/bash", "logs"

    async def rows(self):
        with unreadable.collect() as odd:
            rows = await super().rows()
        assert not odd
        assert all(row.tag == self.tag(row.native_id) for row in rows)
        return rows

    @contextmanager
    def setting(self, name, value, usual):
        self.admin(f"qmgr -c 'set server {name}={value}'")
        try:
            yield
        finally:
            self.admin(f"qmgr -c 'set server {name}={usual}'")

    def forgetful(self):
        """The server keeps nothing of a job once it has ended."""
        if self.scheduler == "pbs":
            return self.setting("job_history_enable", "false", "true")
        return self.setting("keep_completed", "0", "600")

    async def shown(self, native_id):
        """The job's attributes, as a person would look them up."""
        wide = "-w" if self.scheduler == "pbs" else "-1 -t"
        text = (await self.run(f"qstat -f {wide} {shlex.quote(native_id)} | grep -v Variable_List")).stdout
        return dict(line.strip().split(" = ", 1) for line in text.split("\n") if " = " in line)

    def empty(self):
        self.by_hand(f"rm -rf {LOG_DIR}; mkdir -p {LOG_DIR}")
        if self.scheduler == "pbs":
            self.admin("qselect -x | xargs -r qdel -x -W force; true")
        else:
            self.admin("qselect | xargs -r qdel; sleep 3; qselect | xargs -r qdel -p; true")


@contextmanager
def played(scheduler, request):
    site = PbsRecorder(scheduler, request.node.originalname.removeprefix("test_"), remote_cluster(scheduler))
    site.empty()
    yield site
    site.finish()
    site.empty()
