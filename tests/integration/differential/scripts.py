"""Job scripts in the manner of centres' guides.

`{options}` becomes the scheduler's directives, `{probe}` the lines that record the script's surroundings, and
`{index}` and `{submit_dir}` the scheduler's own variables. `{array}` is the directive for two tasks alone.
"""

from typing import NamedTuple

SLURM, SGE, PBS = ("slurm",), ("sge",), ("pbs", "torque")


class Script(NamedTuple):
    text: str
    only: tuple[str, ...] = (*SLURM, *SGE, *PBS)
    args: tuple[str, ...] = ()
    exit_code: int = 0
    prints: str = ""  # what a bash login must see, so that two runs that fail alike do not pass
    every_shell: bool = False  # it is also run from tcsh and zsh logins
    tasks: int = 0
    files: tuple[str, ...] = ()  # empty ones that are there before it is submitted


def bash(body, first="#!/bin/bash", directives="", **more):
    return Script(f"{first}\n{{options}}\n{directives}\n{{probe}}\n{body}\n", **more)


def with_logs(directives, only=PBS, **more):
    """It chooses its own output files, and a directory named `logs` is there for them."""
    text = f'#!/bin/bash\n#PBS -N sample\n{directives}\n{{probe}}\necho "out ${{index}}"\necho err >&2\n'
    return Script(text, only, files=("logs/keep",), **more)


SCRIPTS = {
    "module_load": bash('module load gcc/12\necho "gcc $GCC_LOADED"', prints="gcc 12", every_shell=True),
    "module_purge": bash(
        'module purge\nmodule load gcc/12 mpi\nmodule -t list 2>&1\necho "[${SITE_LOADED-}]"', prints="[]"
    ),
    "module_from_the_login": bash('echo "site ${SITE_LOADED-}"', prints="site yes", every_shell=True),
    "module_program": bash("module load gcc/12 mpi\nsolve 3 >result.txt\ncat result.txt", prints="solved 3"),
    "module_missing": bash("set -e\nmodule load nowhere/1 >/dev/null 2>&1\necho reached", exit_code=1),
    "module_in_a_child": bash(
        "cat >step.sh <<'END'\n#!/bin/bash\nmodule load gcc/12\necho \"step $GCC_LOADED\"\nEND\nbash step.sh",
        prints="step 12",
    ),
    "module_strict": bash(
        'set -euo pipefail\nmodule load gcc/12\necho "gcc $GCC_LOADED"',
        "#!/usr/bin/env bash",
        prints="gcc 12",
    ),
    "login_shebang": bash(
        'module load gcc/12\necho "gcc $GCC_LOADED"', "#!/bin/bash -l", prints="gcc 12", every_shell=True
    ),
    "exported_function": bash("project_dir", prints="/projects/chem"),
    "unexported_function": bash("activate science 2>/dev/null || echo none"),
    "variables_named_like_ours": bash(
        'echo "$workdir $script $key $spool $file"', prints="w s k p f", every_shell=True
    ),
    "interactive_settings": bash('echo "${FROM_RC-}"', every_shell=True),
    "posix_sh": Script('#!/bin/sh\n{options}\n{probe}\necho "$((6 * 7))"\n', prints="42"),
    "no_shebang": Script('{options}\n{probe}\necho "${BASH_VERSION:+bash}"\n', SGE, prints="bash"),
    "tcsh": Script(
        "#!/bin/tcsh\n{options}\n{probe}\nset list = (a b)\necho $#list\n", prints="2", every_shell=True
    ),
    "zsh": Script("#!/bin/zsh\n{options}\n{probe}\nlist=(a b)\nprint $list[1]\n", prints="a"),
    "python": Script(
        "#!/usr/bin/python3\n{options}\nimport os, sys\nos.chdir(os.environ['{submit_dir}'])\n"
        "open('made.txt', 'w').write(os.environ['SCRATCH'])\nprint(sys.stdin.read() or 'no input')\n",
        prints="no input",
    ),
    "shebang_option": bash("false\necho reached", "#!/bin/bash -e", only=(*SLURM, *PBS), exit_code=1),
    "shebang_remark": bash("echo ran", "#!/bin/bash   # a remark", only=SGE, prints="ran"),
    "shell_beats_shebang": Script(
        '#!/bin/sh -e\n{options}\n#$ -S /bin/bash\n{probe}\nfalse\n[[ 1 ]] && echo "ran"\n', SGE, prints="ran"
    ),
    "arguments": bash(
        'printf "<%s>" "$#" "$@"', only=(*SLURM, *SGE), args=("a b", "*", "-n"), prints="<3><a b><*><-n>"
    ),
    "exit_code": bash("echo why >&2\nexit 42", exit_code=42, every_shell=True),
    "exit_trap": bash("trap 'echo cleaned >done.txt' EXIT\nls missing 2>/dev/null", exit_code=2),
    "standard_input": bash("wc -c", prints="0"),
    "broken_pipe": bash('yes | head -n 1\necho "${PIPESTATUS[0]}"', prints="y"),
    "background_tasks": bash(
        "for n in 1 2 3; do echo $n >part.$n & done\nwait\ncat part.*", prints="1\n2\n3"
    ),
    "umask_and_limits": bash("mkdir results\necho x >results/a\nulimit -Sn", every_shell=True),
    "scratch_copy": bash(
        'work=$(mktemp -d)\ncp job.sh "$work/in"\n(cd "$work" && wc -l <in >out)\ncp "$work/out" .\n'
        'rm -r "$work"'
    ),
    "own_text": bash('cmp "$0" job.sh && echo same', prints="same"),
    "here_document": bash("cat <<'END' >input.dat\ncutoff = 400 # $not_expanded\nEND\ncat input.dat"),
    "array": bash('echo "task ${index}" >"task.${index}"', tasks=2),
    "openmp": bash(
        'export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK\necho "$OMP_NUM_THREADS threads"',
        directives="#SBATCH --cpus-per-task=4 --mem-per-cpu=100M --time=5",
        only=SLURM,
        prints="4 threads",
    ),
    "srun": bash(
        "module load gcc/12 mpi\nsrun bash -c 'solve $SLURM_PROCID $GCC_LOADED' | sort",
        directives="#SBATCH --nodes=1 --ntasks=2",
        only=SLURM,
        prints="solved 0 12\nsolved 1 12",
    ),
    # Without `--overlap`, the second step may have to wait for the first to be cleared away, and says so.
    "srun_output": bash(
        "for n in 1 2; do srun --overlap -o step.txt echo $n; done\ncat step.txt", only=SLURM, prints="2"
    ),
    "default_account": bash('echo "$SLURM_JOB_ACCOUNT"', only=SLURM, prints="chem", every_shell=True),
    "comment": bash(
        'squeue -h -j "$SLURM_JOB_ID" -o %k', directives="#SBATCH --comment=chem", only=SLURM, prints="chem"
    ),
    "no_comment": bash('squeue -h -j "$SLURM_JOB_ID" -o %k', only=SLURM, prints="(null)"),
    "own_path": bash(
        'cmp job.sh "$(scontrol show job "$SLURM_JOB_ID" | sed -n \'s/^ *Command=//p\')" && echo same',
        only=SLURM,
        prints="same",
    ),
    "export_none": bash('echo "[${SCRATCH-}]"', directives="#SBATCH --export=HOME,PATH", only=SLURM),
    "job_name": bash('echo "$JOB_NAME" >"$JOB_NAME.txt"\necho "$JOB_NAME"', only=SGE, prints="sample"),
    "own_output": bash('echo more >>"$SGE_STDOUT_PATH"', only=SGE, prints="more"),
    "whole_environment": bash(
        'echo "${FROM_RC-}"', directives="#$ -V\n#PBS -V", only=(*SGE, "torque"), prints="rc"
    ),
    # The qsub of OpenPBS 23.06.06 takes -V and then sends no variables.
    "whole_environment_if_sent": bash('echo "${FROM_RC-}"', directives="#PBS -V", only=("pbs",)),
    "slots": bash('echo "$NSLOTS slots"', directives="#$ -pe smp 2", only=SGE, prints="2 slots"),
    "variables": bash(
        'echo "$SAMPLE"', directives="#$ -v SAMPLE=a1\n#PBS -v SAMPLE=a1", only=(*SGE, *PBS), prints="a1"
    ),
    "node_file": bash('wc -l <"$PBS_NODEFILE"', only=PBS, prints="1"),
    "chunks": bash(
        'echo "$(wc -l <"$PBS_NODEFILE") ranks of $OMP_NUM_THREADS"',
        directives="#PBS -l select=2:ncpus=4:mpiprocs=2:ompthreads=2:mem=1gb,walltime=0:10:00",
        only=("pbs",),
        prints="4 ranks of 2",
    ),
    "nodes_and_limits": bash(
        'echo "$PBS_NP on $PBS_NUM_NODES"',
        directives="#PBS -l nodes=2:ppn=2,walltime=0:10:00,pvmem=2gb,file=1gb",
        only=("torque",),
        prints="4 on 2",
    ),
    "routed": bash(
        'echo "$PBS_O_QUEUE"', directives="#PBS -q route -l walltime=5:00", only=PBS, prints="route"
    ),
    "odd_name": bash('echo "$PBS_JOBNAME"', directives="#PBS -N t=300:a", only=("torque",), prints="t=300:a"),
    "named_shell": bash('echo "$SHELL"', directives="#PBS -S /bin/sh", only=PBS, every_shell=True),
    "shared_output": bash("echo ours", directives="#PBS -W umask=022", only=PBS, prints="ours"),
    "joined_output": with_logs("#PBS -j oe -o logs/all.txt"),
    "output_in_a_directory": with_logs("#PBS -o logs/ -e logs"),
    "joined_in_a_directory": with_logs("#PBS -j oe -o logs"),
    "tasks_in_a_directory": with_logs("{array}\n#PBS -o logs/ -e logs", tasks=2),
    "output_by_index": with_logs("{array}\n#PBS -j oe -o logs/task^array_index^", ("pbs",), tasks=2),
    "output_by_id": with_logs("#PBS -o logs/$PBS_JOBID.out -e logs/$PBS_JOBNAME.err", ("torque",)),
    "tasks_by_id": with_logs("{array}\n#PBS -j oe -o logs/$PBS_JOBID.out", ("torque",), tasks=2),
}
