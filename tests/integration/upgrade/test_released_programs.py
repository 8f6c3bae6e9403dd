"""The release's examples, and the Python programs in its docs, run unchanged against today's code."""

import asyncio
import re
import shutil
import subprocess
import sys
import textwrap

import pytest

from sandbox.commands import CACHE
from tests.integration.upgrade.deployment import Deployment
from tests.support import until

# The docs show this part alone, and leave what surrounds it to the reader.
AROUND_EVENTS = """
import asyncio, datetime
from broker import Client, JobState

async def listen(client, last_seen):
{}

async def main():
    async with Client() as client:
        last_seen = datetime.datetime.now(datetime.UTC)
        await client.submit("wing-1", dict(script="true", labels=dict(study="wing")))
        await listen(client, last_seen)

asyncio.run(main())
"""


@pytest.fixture(scope="module")
async def deployment(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    clusters = {name: servers.table(name) for name in ("slurm", "sge")}
    stores = {"results": {"url": tmp_path_factory.mktemp("results").as_uri()}}
    async with Deployment(servers, folder, "sqlite", clusters=clusters, stores=stores) as deployment:
        worker = await deployment.start()
        yield deployment
        assert not worker.faults()


async def prints(deployment, name, argv, text, meanwhile=None):
    """Run a program that never ends until it has printed the text, and return all that it printed."""
    log = deployment.dir / f"{name}.log"
    with (
        log.open("w") as file,
        subprocess.Popen(argv, env=deployment.env, cwd=deployment.dir, stdout=file, stderr=file) as process,
    ):

        def shown(words):
            assert process.poll() is None, log.read_text()
            return words in log.read_text()

        try:
            if meanwhile:
                await until(lambda: shown("listening"), "the subscriber")
                await meanwhile()
            await until(lambda: shown(text), repr(text))
        finally:
            process.kill()
    return log.read_text()


async def test_the_released_examples_run_unchanged(deployment, release):
    # On a copy, beside the packages that the JavaScript ones import.
    examples = shutil.copytree(release / "examples", deployment.dir / "examples")
    (examples / "javascript/node_modules").symlink_to(CACHE.parent / "examples/javascript/node_modules")
    (deployment.dir / "job.sh").write_text("exit 7\n")
    tried = set()

    def program(name, *words):
        (path,) = examples.glob(f"*/{name}")
        tried.add(path)
        if path.suffix == ".js":
            return ["node", path, *words, "--namespace", deployment.namespace]
        return [sys.executable, path, *words]

    async def produce_and_subscribe(language):
        async def produce():
            producer = program(f"producer.{language}", language, "job.sh", "--cluster", "slurm")
            for _ in range(2):
                assert await deployment.run(*producer) == (7, f"{language} failed\n")

        deployment.queues.append(f"{deployment.namespace}.default.{language}")
        subscriber = program(f"subscriber.{language}", f"events-{language}", "--name", language)
        heard = await prints(deployment, language, subscriber, f"job.state {language} failed", produce)
        assert re.findall(rf"job.state {language} (\w+)", heard) == [
            "accepted",
            "queued",
            "running",
            "failed",
        ]

    async def pipeline():
        assert await deployment.run(*program("pipeline.py", "demo", "slurm", "sge", "results")) == (
            0,
            "demo-square completed on slurm\ndemo-add completed on sge\nthe sum of the squares is 30\n",
        )

    await asyncio.gather(produce_and_subscribe("py"), produce_and_subscribe("js"), pipeline())
    assert tried == {*examples.glob("python/*.py"), *examples.glob("javascript/*.js")}


async def test_the_programs_in_the_released_docs_run_unchanged(deployment, release):
    pages = "".join(page.read_text() for page in sorted(release.rglob("*.md")))
    single, many, events = re.findall(r"(?ms)^```python\n(.*?)^```", pages)
    listener = [sys.executable, "-uc", AROUND_EVENTS.format(textwrap.indent(events, "    "))]
    first, (status, second), heard = await asyncio.gather(
        deployment.run(sys.executable, "-c", single),
        deployment.run(sys.executable, "-c", many),
        prints(deployment, "listener", listener, "wing-1 completed"),
    )
    assert first == (0, "completed 0 hello\n\n")
    assert (status, sorted(second.splitlines())) == (0, [f"case-{number} completed" for number in range(3)])
    assert heard.startswith("wing-1 accepted\n")
