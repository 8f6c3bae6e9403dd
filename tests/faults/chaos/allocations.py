"""Ending pools' allocations from outside, and noting what their jobs may then report. All methods block."""

from tests.faults.chaos.wipes import wait

NAME = "small"
_POOL = {"cpus": 16, "walltime": "12h", "job_walltime": "2h", "max_allocations": 3, "idle_timeout": 10}
POOLS = {"slurm": {NAME: _POOL | {"queue": "pooled"}}, "sge": {NAME: _POOL | {"max_allocations": 2}}}
# Slurm's pool has a node to itself, so that these faults meet no other job.
SLURM_NODES, _NODE = 4, "n4"
SLURM_CONF = f"""PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=batch Nodes=n[1-3] Default=YES MaxTime=1-00:00:00 State=UP
PartitionName=pooled Nodes={_NODE} PriorityTier=1 State=UP
PartitionName=urgent Nodes={_NODE} PriorityTier=9 State=UP
"""
KINDS = [
    *((cluster, action) for cluster in POOLS for action in ("kill_allocation", "requeue_allocation")),
    ("slurm", "preempt_allocation"),
]
_PREEMPTED, KILLED = {("failed", "preempted")}, {("failed", "signal"), ("cancelled", None)}
_BY_SLURM_STATE = {"NODE_FAIL": {("failed", "node_failure")}, "PREEMPTED": _PREEMPTED}


class Allocations:
    def __init__(self, cluster, account):
        self._cluster, self._account, self._slurm = cluster, account, cluster.scheduler == "slurm"
        self.true_ends = {}  # By native id, each state and reason with which a job in it may end.

    def _allow(self, native_id, ends):
        self.true_ends.setdefault(str(native_id), set()).update(ends)

    def _ask_slurm(self):
        """Slurm itself tells which allocations a fault has met."""

        def rows():
            listing = self._cluster.admin("squeue", "-h", "-tall", "-ppooled", "-o%i %T").stdout
            return [line.split() for line in listing.splitlines()]

        wait(lambda: all(state != "COMPLETING" for _, state in rows()), "the allocations to end", 300)
        for native_id, state in rows():
            self._allow(native_id, _BY_SLURM_STATE.get(state, ()))

    def kill(self, native_id):
        if self._slurm:
            self._cluster.admin("scontrol", "update", f"NodeName={_NODE}", "State=DOWN", "Reason=chaos")
            # The node comes back by itself when it next registers, and then this is refused.
            self._cluster.admin("scontrol", "update", f"NodeName={_NODE}", "State=RESUME", check=False)
            self._ask_slurm()
        else:
            self._allow(native_id, KILLED)
            self._cluster.admin("qdel", native_id, check=False)  # An earlier fault may have ended it.

    def requeue(self, native_id):
        """The pool asks for no requeues, but an administrator can overrule that."""
        self._allow(native_id, _PREEMPTED)
        if self._slurm:
            self._cluster.admin("scontrol", "update", f"JobId={native_id}", "Requeue=1", check=False)
            self._cluster.admin("scontrol", "requeue", native_id, check=False)
        else:
            self._cluster.admin("qmod", "-f", "-rj", native_id, check=False)

    def preempt(self, _):
        urgent = "sbatch --wait --partition=urgent --exclusive --output=/dev/null --wrap=true"
        self._account.run(urgent, check=True, timeout=300)
        self._ask_slurm()
