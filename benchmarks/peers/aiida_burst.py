"""Submit held jobs through AiiDA's asyncssh transport, four at once, and print the seconds taken.

This is the least that it can do for a job: put one file and run sbatch. Its engine, its database and
its folder per job are left out, and so is the login shell that it starts by default.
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
            await transport.putfile_async(script, f"{root}/{number}.sh")
            status, _, errors = await transport.exec_command_wait_async(f"sbatch {number}.sh", workdir=root)
            assert status == 0, errors

    with tempfile.NamedTemporaryFile("w") as file:
        file.write("#!/bin/sh\n#SBATCH --hold\necho hello\n")
        file.flush()
        began = time.time()
        await asyncio.gather(*(submitter(file.name) for _ in range(4)))
        print(time.time() - began)
    await transport.close_async()


asyncio.run(main(int(sys.argv[1]), sys.argv[2]))
