"""A login that is set up as people at a centre have theirs, and a person who types there."""

import shlex
from pathlib import Path

import asyncssh

# Lmod and Environment Modules cannot be installed together, and either will do.
MODULES = next(
    filter(Path.exists, map(Path, ("/usr/share/lmod/lmod/init", "/usr/share/modules/init"))), "/no/modules"
)
# Short names such as these are common in profiles, and a careless wrapper would overwrite them.
VARIABLES = {"workdir": "w", "script": "s", "key": "k", "spool": "p", "file": "f"} | {
    "SCRATCH": "/scratch",
    "SBATCH_ACCOUNT": "chem",
    "SQUEUE_FORMAT": "%i",
}
_EXPORTS = "".join(f"export {name}={value}\n" for name, value in VARIABLES.items())
_SETENVS = "".join(f"setenv {name} {value}\n" for name, value in VARIABLES.items())
_COMMON = (
    "module use $HOME/modulefiles\nmodule load site\numask 027\necho 'Welcome. Your quota is 93% full.'\n"
)

FILES = {
    ".bash_profile": (
        f"[ ! -r ~/.profile ] || . ~/.profile\n. {MODULES}/bash\n{_COMMON}{_EXPORTS}ulimit -Sn 900\n"
        "project_dir() { echo /projects/chem; }\nexport -f project_dir\n"
        'activate() { echo "using $1"; }\n. ~/.bashrc\n'
    ),
    ".bashrc": "case $- in *i*) ;; *) return ;; esac\nexport FROM_RC=rc\n",
    ".zprofile": f". {MODULES}/zsh\n{_COMMON}{_EXPORTS}ulimit -Sn 900\n",
    ".zshrc": "export FROM_RC=rc\n",
    ".login": f"source {MODULES}/tcsh\n{_COMMON}{_SETENVS}limit descriptors 900\n",
    ".tcshrc": "if ($?prompt) setenv FROM_RC rc\n",
    "modulefiles/site": "#%Module\nsetenv SITE_LOADED yes\n",
    "modulefiles/gcc/12": "#%Module\nsetenv GCC_LOADED 12\n",
    "modulefiles/mpi": "#%Module\nprepend-path PATH $env(HOME)/mpi\n",
    "mpi/solve": '#!/bin/sh\necho solved "$@"\n',
}


async def write_files(rig, files):
    """Put files on the cluster, by their paths from the login's home."""
    lines = (
        f"mkdir -p {shlex.quote(str(Path(name).parent))} && "
        f"printf %s {shlex.quote(text)} >|{shlex.quote(name)}"
        for name, text in files.items()
    )
    await rig.sh(" && ".join(lines))


async def install(rig):
    await write_files(rig, FILES)
    await rig.sh("chmod +x mpi/solve")


async def type_at_a_terminal(table, lines):
    """Log in as a person does, with a terminal and no command, and type the lines."""
    options = {"port": table.get("port", 22), "username": table["user"], "client_keys": [table["key"]]}
    async with asyncssh.connect(
        table["host"], known_hosts=table["known_hosts"], config=None, **options
    ) as ssh:
        process = await ssh.create_process(term_type="dumb", errors="replace")
        for number, line in enumerate(lines):
            process.stdin.write(f"{line}; echo 'typed'{number}'.'\n")
            await process.stdout.readuntil(f"typed{number}.")
