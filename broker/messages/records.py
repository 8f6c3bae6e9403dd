"""What the scheduler knows of a job, and what the job used. What is not known is absent, never zero."""

from typing import Annotated

from broker.messages.fields import Open, Time, doc


class Record(Open, kw_only=True):
    """The scheduler's view of a job, as of the last poll."""

    native_state: Annotated[str | None, doc("The scheduler's own word for the state.")] = None
    queue: Annotated[str | None, doc("The queue or partition.")] = None
    account: Annotated[str | None, doc("The account charged.")] = None
    qos: Annotated[str | None, doc("The quality of service.")] = None
    priority: Annotated[float | None, doc("The priority, on the scheduler's own scale.")] = None
    pending_reason: Annotated[str | None, doc("Why it has not started, in the scheduler's words.")] = None
    expected_start: Annotated[Time | None, doc("When the scheduler expects it to start.")] = None
    submitted_at: Annotated[Time | None, doc("When the scheduler took it.")] = None
    eligible_at: Annotated[Time | None, doc("When it first could have started.")] = None
    started_at: Annotated[Time | None, doc("When its latest attempt started.")] = None
    ended_at: Annotated[Time | None, doc("When it ended.")] = None
    nodes: Annotated[str | None, doc("The allocated nodes, comma-separated; Slurm folds ranges.")] = None
    node_count: Annotated[int | None, doc("How many nodes it has or asks for.")] = None
    cpus: Annotated[int | None, doc("How many CPUs it has or asks for, in all.")] = None
    gpus: Annotated[int | None, doc("How many GPUs it has or asks for, in all.")] = None
    memory_bytes: Annotated[int | None, doc("Its memory limit, over all nodes.")] = None
    walltime_seconds: Annotated[int | None, doc("Its time limit.")] = None
    restarts: Annotated[int | None, doc("How often the scheduler has restarted it.")] = None


class Measure(Open, kw_only=True):
    """One quantity, over the tasks of a job or step."""

    average: Annotated[float | None, doc("The average over the tasks.")] = None
    peak: Annotated[float | None, doc("The highest value of any task.")] = None
    peak_node: Annotated[str | None, doc("The node where the peak was seen.")] = None
    peak_task: Annotated[int | None, doc("The task that had the peak.")] = None


class Consumption(Open, kw_only=True):
    """What a job or one of its steps consumed."""

    elapsed_seconds: Annotated[float | None, doc("Time spent running.")] = None
    suspended_seconds: Annotated[float | None, doc("Time spent suspended.")] = None
    user_cpu_seconds: Annotated[float | None, doc("CPU time in user mode.")] = None
    system_cpu_seconds: Annotated[float | None, doc("CPU time in the kernel.")] = None
    cpu_seconds: Annotated[float | None, doc("CPU time in all.")] = None
    allocated_cpus: Annotated[int | None, doc("CPUs allocated.")] = None
    requested_cpus: Annotated[int | None, doc("CPUs requested.")] = None
    allocated_gpus: Annotated[int | None, doc("GPUs allocated.")] = None
    allocated_memory_bytes: Annotated[int | None, doc("Memory allocated, over all nodes.")] = None
    requested_memory_bytes: Annotated[int | None, doc("Memory requested, over all nodes.")] = None
    rss_bytes: Annotated[Measure | None, doc("Resident memory.")] = None
    virtual_bytes: Annotated[Measure | None, doc("Virtual memory.")] = None
    page_faults: Annotated[Measure | None, doc("Major page faults.")] = None
    disk_read_bytes: Annotated[Measure | None, doc("Bytes read.")] = None
    disk_written_bytes: Annotated[Measure | None, doc("Bytes written.")] = None
    cpu_frequency_hertz: Annotated[float | None, doc("The average CPU frequency.")] = None
    energy_joules: Annotated[float | None, doc("Energy consumed.")] = None


class StepUsage(Consumption, kw_only=True):
    """What one Slurm step consumed."""

    step: Annotated[str, doc("The step: `batch`, `0`, `1` and so on.")]


class Usage(Consumption, kw_only=True):
    """What a finished job consumed. For an array, times are sums and peaks the highest of any task."""

    steps: Annotated[list[StepUsage], doc("The same for each step, on Slurm.")] = []
