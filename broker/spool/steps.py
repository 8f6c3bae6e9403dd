"""The part of a launch file that prepares a job's software: prologues, modules and the container.

These steps cannot run in the shell that reads the launch file, which may be dash and has none of the login's
functions. So `hb_exec` becomes a new bash, which reads the launch file again and runs `hb_prepare`. For a
container, the image's own /bin/sh reads it a third time and runs `hb_script`. Only the variables in `_PASSED`
go on command lines, so the job's environment never does.

The file $hb_failure names the step that is under way, and is emptied just before the script starts. If the
process ends while that file has text, however it ends, the script never began.
"""

from collections.abc import Sequence
from shlex import join, quote

from broker.executors.containers import ContainerCommand
from broker.executors.launch_plan import LaunchPlan

# A login with tcsh or zsh cannot export its `module`, and a login without a profile has not defined it.
FIND_MODULE = """for hb_file in "${MODULESHOME-}/init/sh" /etc/profile.d/lmod.sh /etc/profile.d/modules.sh; do
command -v module >/dev/null || [ ! -r "$hb_file" ] || . "$hb_file"
done"""

_PASSED = ("dir", "try", "index", "program", "option", "result", "failure", "start")
# Schedulers set these for a job that has GPUs, which may have been asked for in a directive.
_IF_GIVEN_GPUS = (
    "case ${CUDA_VISIBLE_DEVICES-}${ROCR_VISIBLE_DEVICES-} in '' | NoDevFiles* | -1) ;; *) %s ;; esac"
)


def needed(plan: LaunchPlan) -> bool:
    return bool(plan.prologues or plan.modules or plan.container)


def step(failure: str) -> str:
    """The line that begins a step. `failure` is what the job's owner is told if the step does not finish."""
    return f'printf "%s\\n" {quote(failure)} >|"$hb_failure" || exit 97'


def read_again(function: str) -> str:
    """The arguments that make a new shell read the launch file and call one of its functions."""
    variables = " ".join(f"hb_{name}=${number}" for number, name in enumerate(_PASSED, 1))
    command = f'hb_again=1 {variables}; . "$hb_dir/launch.$hb_try" && {function}'
    return " ".join(["-c", quote(command), "hpc-broker", *(f'"$hb_{name}"' for name in _PASSED)])


def prepare(plan: LaunchPlan, site_exports: Sequence[str]) -> list[str]:
    """The body of `hb_prepare`. `site_exports` set the variables that a prologue may read."""
    lines = [*site_exports]
    if plan.prologues or plan.modules:
        lines.append(FIND_MODULE)
    for code in plan.prologues:
        # With `||` after `eval`, a `set -e` in the prologue would have no effect.
        lines += [step("the prologue failed"), f"eval {quote(code)} </dev/null >&2"]
        lines += ['[ "$?" = 0 ] || exit 97', "set +aeux"]
    if plan.prologues:
        lines.append(f"cd {quote(plan.paths.workdir)} || exit 97")
    if not plan.container:
        # A module adds to variables such as PATH, so the job's own values must be there first.
        lines.append("hb_environment")
    for name in plan.modules:
        lines += [
            step(f"the module {name} could not be loaded"),
            f"module load {quote(name)} </dev/null >&2 || exit 97",
        ]
    return lines + (_enter(plan, plan.container) if plan.container else ["hb_script"])


def _enter(plan: LaunchPlan, command: ContainerCommand) -> list[str]:
    inside = read_again("hb_environment && hb_script")
    with_gpus = f"set -- {join(command.gpu_options)}"
    return [
        step("the container did not start"),
        "set --",
        with_gpus if plan.spec.job.resources.gpus else _IF_GIVEN_GPUS % with_gpus,
        f'exec {join(command.start)} "$@" {join(command.end)} /bin/sh {inside}',
    ]
