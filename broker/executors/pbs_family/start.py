"""Lines for the wrapper that make a script start as it would if the scheduler had started it."""

from broker.executors.interface import SubmitSpec

# The scheduler's own output file has the mode that `-W umask` and the site's settings would give the job's.
_OUTPUT_MODE = (
    'hb_umask=$([ -f "/proc/$$/fd/1" ] && stat -Lc %a "/proc/$$/fd/1" 2>/dev/null) || hb_umask=600',
    'hb_umask=$(printf %o "$((0777 & ~0$hb_umask))")',
)


def launch(spec: SubmitSpec, task_suffix: str, stdout: str, stderr: str, path_suffix: str = "") -> list[str]:
    """Every argument except `spec` is a shell word, which is expanded when the job starts.

    `task_suffix` ends the name of a task's log. `stdout` and `stderr` are the scheduler's names for those
    files in a directory, and `path_suffix` is what has been added to the paths of the directives.
    """
    lines = [f'hb_log="$hb_dir/{spec.tag}.err.log{task_suffix if spec.array else ""}"', *_OUTPUT_MODE]
    if spec.directives.stdout or spec.directives.stderr:
        # Only the node can tell whether a path with no slash at its end names a directory.
        for stream, name in (("stdout", stdout), ("stderr", stdout if spec.directives.join else stderr)):
            path = f'"${{hb_{stream}%{path_suffix}}}"'
            lines.append(f"[ ! -d {path} ] || hb_{stream}={path}/{name}")
    return lines
