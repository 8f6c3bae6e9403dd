"""Which executor serves which `scheduler`."""

from broker.config import Cluster
from broker.executors.interface import Executor
from broker.executors.pbs import Pbs
from broker.executors.sge import GridEngine
from broker.executors.slurm import Slurm
from broker.executors.torque import Torque

EXECUTORS: dict[str, type[Executor]] = {"slurm": Slurm, "pbs": Pbs, "torque": Torque, "sge": GridEngine}


def executor_for(cluster: Cluster) -> Executor:
    return EXECUTORS[cluster.scheduler](cluster)
