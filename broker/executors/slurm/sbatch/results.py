"""What sbatch's output means. A submission counts as refused only on messages that are known to mean it."""

import re

from broker.executors.interface import Accepted, CommandResult, Deferred, Rejected, SubmitResult, Unclear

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
    r"|I/O error writing script|MaxJobCount limit reached|Required ports are in use|Rate limit exceeded"
    r"|Licenses currently unavailable|Max powered up nodes reached"
)
# The controller is full or busy, and sbatch means to ask again. retries.sh stops it at that point.
_RETRYING = re.compile(r"^\S*sbatch: .*, (?:sleeping and )?retrying$", re.MULTILINE)
_STOPPED_IN_TIME = 75
_POLICY = "Job violates accounting/QOS policy"
# The limit that was hit is named on a line of its own. Waiting helps only if it limits the number of jobs.
_SUBMIT_LIMIT = re.compile(
    r"^\S+ error: (?:(?:QOS|Assoc|Max)\w*Submit\w+|Reached jobs per hour limit)$", re.MULTILINE
)
_NEVER = re.compile(
    r"Invalid (?!Protocol|protocol|authentication|job credential)|Requested |Job dependency problem"
    r"|Circular job dependency|Node count specification|More processors requested|Memory specification"
    r"|Temporary disk specification|Task count specification|CPU count|Access/permission denied"
    r"|Access denied|User's group not permitted|Pathname of a file|No partition specified|Job script not"
    r"|Time limit specification|Burst Buffer (?:request invalid|permission|resource limit)|Job size spec"
    r"|Job violates|Unspecified error|Duplicate job id|Problem using reservation|Core specialization"
    r"|Job missing required|Cannot request|Immediate execution impossible|Operation not permitted"
    r"|Unknown error|Multiple partition job request|Job --batch option|No eligible clusters|Multiple KNL"
    r"|Task distribution spec|Duplicate generic resource|Memory required by task|Requires more ports"
    r"|RestrictedCoresPerGPU|Required nodes do not fit topology|Job cannot be submitted without"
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


def read(output: CommandResult) -> SubmitResult:
    ids = set(_ID.findall(output.stdout))
    if output.status == 0 and len(ids) == 1:
        return Accepted(ids.pop())
    if output.status == 127 and not ids and re.search(r"sbatch.*(?:not found|No such file)", output.stderr):
        return Deferred(output.words, down=True)
    answers = _ANSWER.findall(output.stderr)
    if not ids and not answers and (notice := _RETRYING.search(output.stderr)):
        cause = f"the Slurm controller is full or busy ({notice[0]})"
        # If sbatch was stopped any later, a second request may have been on its way.
        certain = output.status == _STOPPED_IN_TIME
        return Deferred(cause) if certain else Unclear(f"{cause}, and there was no answer to the retry")
    if ids or output.status not in (1, 255):
        return Unclear(output.words)
    if answers:
        return _answered(answers[-1], output)
    if _BROKEN_CLIENT.search(output.stderr):
        return Deferred(output.words, down=True)
    return Rejected(output.words) if _BAD_OPTION.search(output.stderr) else Unclear(output.words)


def _answered(answer: str, output: CommandResult) -> SubmitResult:
    if _AWAY.search(answer):
        return Deferred(output.words, down=True)
    if answer.startswith(_POLICY):
        return Deferred(output.words) if _SUBMIT_LIMIT.search(output.stderr) else Rejected(output.words)
    if _LATER.match(answer):
        return Deferred(output.words)
    return Rejected(output.words) if _NEVER.match(answer) else Unclear(output.words)
