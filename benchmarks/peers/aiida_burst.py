"""Submit held jobs through AiiDA's asyncssh transport, four at once, and print the seconds taken.

This is the least that it can do for a job: make a folder, put one file, run sbatch. Its engine and its
database are left out, and so is the login shell that it starts by default.
"""

import asyncio
import sys
import tempfile
import time

from aiida.transports.plugins.ssh_async import AsyncSshTransport


async def main(count, home):
    transport = AsyncSshTransport(machine="cluster", use_login_shell=False)
    await transport.open_async()
    root, numbers = f"{home}/aiida-{time.time_ns()}", iter(range(count))
    await transport.mkdir_async(root)

    async def submitter(script):
        for number in numbers:
            folder = f"{root}/{number}"
            await transport.mkdir_async(folder)
            await transport.putfile_async(script, f"{folder}/job.sh")
            status, _, errors = await transport.exec_command_wait_async("sbatch job.sh", workdir=folder)
            assert status == 0, errors

    with tempfile.NamedTemporaryFile("w") as file:
        file.write("#!/bin/sh\n#SBATCH --hold\necho hello\n")
        file.flush()
        began = time.time()
        await asyncio.gather(*(submitter(file.name) for _ in range(4)))
        print(time.time() - began)
    await transport.close_async()


asyncio.run(main(int(sys.argv[1]), sys.argv[2]))
