"""What sbatch's output means. Only words known to mean "no job was made" are taken so."""

import re

from broker.executors.interface import Accepted, Deferred, Output, Receipt, Rejected, Unclear

_ID = re.compile(r"^(?:Submitted batch job )?([0-9]+)(?:;\S+| on cluster \S+)?[ \t\r]*$", re.MULTILINE)
# The controller's answer, or the lack of one. Other lines may quote the user's text.
_ANSWER = re.compile(r"Batch job submission failed: (.*)")

_AWAY = re.compile(
    r"Unable to contact slurm controller \(connect failure\)|(?:[Cc]ontroller is|backup) in standby mode"
    r"|System submissions disabled|Invalid authentication credential|Protocol authentication error"
)
_LATER = re.compile(
    r"Required partition not available|Resource temporarily unavailable|Unable to create job record"
    r"|Requested nodes are busy|Required node not available|Requested operation is presently disabled"
    r"|I/O error writing script"
)
_POLICY = "Job violates accounting/QOS policy"
# The limit that was hit is named on a line of its own. Only those on the number of jobs pass by waiting.
_LIMIT = re.compile(r"^\S+ error: ((?:QOS|Assoc|Max)\w+)$", re.MULTILINE)
_NEVER = re.compile(
    r"Invalid (?!Protocol|protocol|authentication|job credential)|Requested |Job dependency problem"
    r"|Circular job dependency|Node count specification|More processors requested|Memory specification"
    r"|Temporary disk specification|Task count specification|CPU count|Access/permission denied"
    r"|Access denied|User's group not permitted|Pathname of a file|No partition specified|Job script not"
    r"|Time limit specification|Burst Buffer (?:request invalid|permission|resource limit)|Job size spec"
    r"|Job violates|Unspecified error|Duplicate job id|Problem using reservation|Core specialization"
    r"|Job missing required|Cannot request|Immediate execution impossible"
)

# What sbatch says when it stops before it has asked the controller.
_BROKEN_CLIENT = re.compile(
    r"^\S+ (?:fatal|error): (?:Could not establish a configuration source|Unable to process configuration"
    r"|Problem talking to (?:the )?database|getcwd failed|(?:Plug-in|Plugin) initialization failed"
    r"|Failed to initialize plugin stack)",
    re.MULTILINE,
)
_BAD_OPTION = re.compile(
    r"^\S*sbatch: (?:(?:unrecognized|invalid) option|option .* (?:ambiguous|requires an|doesn't allow))"
    r"|^\S*sbatch: (?:error|fatal): (?:[Ii]nvalid (?!auth|Protocol|protocol)|.*mutually exclusive"
    r"|--[a-z-]+.* (?:invalid|must|requires|cannot|can't|not supported|only)|.* is not a valid node count"
    r"|Nice value|Priority must|Unable to open file|Bad value|[Uu]nrecognized|cli_filter plugin terminated"
    r"|Failure getting NodeNames|slurm_read_hostfile|.*[Dd]istribution)",
    re.MULTILINE,
)


def read(output: Output) -> Receipt:
    ids = set(_ID.findall(output.stdout))
    if output.status == 0 and len(ids) == 1:
        return Accepted(ids.pop())
    if output.status == 127 and not ids and re.search(r"sbatch.*(?:not found|No such file)", output.stderr):
        return Deferred(output.words, down=True)
    if ids or output.status not in (1, 255):
        return Unclear(output.words)
    if answers := _ANSWER.findall(output.stderr):
        return _answered(answers[-1], output)
    if _BROKEN_CLIENT.search(output.stderr):
        return Deferred(output.words, down=True)
    return Rejected(output.words) if _BAD_OPTION.search(output.stderr) else Unclear(output.words)


def _answered(answer: str, output: Output) -> Receipt:
    if _AWAY.search(answer):
        return Deferred(output.words, down=True)
    if answer.startswith(_POLICY):
        lasting = any("Submit" not in limit for limit in _LIMIT.findall(output.stderr))
        return Rejected(output.words) if lasting else Deferred(output.words)
    if _LATER.match(answer):
        return Deferred(output.words)
    return Rejected(output.words) if _NEVER.match(answer) else Unclear(output.words)
