"""The list of a job's outputs, as a child and a download get it."""

from broker.database import outputs
from broker.jobs.model import Policy
from broker.messages.files import Collected, StoredFile
from broker.staging import files
from tests.integration.database import rows


def array(job_id, counts, paths, rerun_of=None):
    stored = [StoredFile(store="s", key=f"{job_id}/{path}", size=1, path=path) for path in paths]
    collected = Collected(count=len(stored), size=len(stored), files=stored)
    return rows.job(job_id, counts=counts, outputs=collected, policy=Policy(rerun_of=rerun_of))


async def test_a_rerun_of_some_tasks_has_the_other_tasks_outputs_too(database):
    runs = [
        array("first", {"completed": 1, "failed": 2}, ["0", "1"]),
        array("second", {"failed": 2}, ["core"], "first"),
        array("third", {"completed": 2}, ["1", "2"], "second"),
    ]
    await database.write(rows.add, runs)

    found = await database.read(outputs.of_parents, "a", ["third"])

    assert [file.key for file in files.select(found["third"], "third", None)] == [
        "first/0",
        "third/1",
        "third/2",
    ]
