"""A site's private directory on the cluster, and the scripts that work in it."""

import hashlib
import math
import posixpath
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from shlex import join, quote

from more_itertools import chunked
from msgspec import Struct, json

from broker.config import Site
from broker.executors import launch_plan
from broker.executors.interface import TAG_LENGTH, CommandResult, Executor, SchedulerError
from broker.jobs.evidence import Deferred, Rejected, RunLock, SubmitResult, Unclear, WrapperRecord
from broker.jobs.manifests import Manifest
from broker.jobs.model import UID_LENGTH, Allocation, JobRecord
from broker.spool import launch, records
from broker.ssh.login import SshError
from broker.ssh.pool import ShellPool
from broker.ssh.shell import KILLED, Answer, Frame, Shell, remote_code, remote_file

# How many seconds a batch may take to reach the login node. Claims are kept for much longer than this.
EXPIRY = 300
TAIL_BYTES = 2000
NAMES_PER_COMMAND = 500
# A call must end within `query_timeout`, even on a file system that takes many milliseconds for each file.
_JOBS_PER_CALL = 500
# After so many seconds, a working directory or a job's standard error is taken to hang.
_WORKDIR_TIMEOUT, _FILE_TIMEOUT = 3, 2
# So many files may hang before the rest of a call's files are left unread.
_MAX_HUNG_FILES = 2
FOLDER = re.compile(rf"^\./([0-9a-f]{{{UID_LENGTH}}})$", re.MULTILINE)


class SpoolError(SshError):
    """The spool cannot be read, so nothing may be concluded from what seems to be missing there."""


class Submission(Struct):
    job: JobRecord
    allocation: Allocation
    number: int
    plan: launch_plan.LaunchPlan
    dropped: Sequence[int] = ()  # The tasks that the wrapper must refuse to start.
    manifest: Manifest | None = None


class Submitted(Struct):
    results: dict[str, SubmitResult]  # By uid. The batch never reached an allocation that has none.
    unwritable: bool
    # These exceptions were raised in the broker's own code, and are keyed by uid. An allocation that has one
    # and no result was left out of the batch.
    faults: dict[str, Exception]


def suffix(index: int | None) -> str:
    """What tells one task's files from another's in a job's folder."""
    return "" if index is None else f".{index}"


def _calls(function: str, names: Sequence[str]) -> list[str]:
    return [join([function, *some]) for some in chunked(names, NAMES_PER_COMMAND)]


class Spool:
    def __init__(
        self, site: Site, shells: ShellPool, executor: Executor, database_id: str, namespace: str, epoch: int
    ) -> None:
        self.shells, self.executor = shells, executor
        self._site, self._namespace, self._epoch = site, namespace, epoch
        # Whether some job has been sent here. Until then, a spool that is missing is created. Afterwards it
        # is an error.
        self.in_use: Callable[[], bool] = lambda: False
        # Returns the shell lines that save what a restored database would need: the serial, and copies of the
        # named records, which are about to be removed from the inbox.
        self.evidence: Callable[[Sequence[str]], list[str]] = lambda _: []
        self._hung_files: deque[tuple[str, int | None]] = deque(maxlen=1000)
        # Two sites may share a home and even a scheduler, so folders and tags are a site's own.
        self._folder = f"{database_id}-{site.name}"
        digest = hashlib.sha256(self._folder.encode()).hexdigest()
        self.prefix = f"h-{digest}"[: TAG_LENGTH - UID_LENGTH - 1] + "-"

    @property
    def path(self) -> str:
        """This is known only once a shell has been opened on the login node."""
        return f"{self.shells.login_info.absolute(self._site.settings.spool)}/{self._folder}"

    def tag(self, uid: str) -> str:
        return self.prefix + uid

    def workdirs(self, tenant: str, root: str) -> str:
        """The folder under this `workdir_root` that holds the tenant's default working directories."""
        return f"{root}/{self._namespace}/{tenant}"

    def location(self, job: JobRecord, uid: str | None = None) -> launch_plan.JobLocation:
        """Where the job lives on the cluster, with the tag and folder of that allocation or of its first."""
        uid = uid or job.uid
        root = job.workdir_root or self._site.settings.workdir_root
        return launch_plan.JobLocation(
            job_id=job.job_id,
            tag=self.tag(uid),
            folder=f"{self.path}/jobs/{uid}",
            default_workdir=f"{self.workdirs(job.tenant, root)}/{job.job_id}",
            absolute=self.shells.login_info.absolute,
            has_bash=self.shells.login_info.has_bash,
            variables=self.shells.login_info.variables,
            cache=self.shells.login_info.absolute(
                f"{self._site.settings.cache.directory or f'{root}/.cache'}/{self._folder}"
            ),
        )

    def _script(self, lines: Iterable[str], *, submitting: bool = False) -> str:
        head = f"hb_spool={quote(self.path)} hb_epoch={self._epoch} hb_in_use={'1' * self.in_use()}"
        if not submitting:  # A job would inherit these changes to the login's variables.
            head += f" spool=$hb_spool me={quote(self.shells.login_info.user)}\n{self.executor.query_prelude}"
        return "\n".join([head, remote_code("spool/scripts/spool.sh"), *lines])

    def _checked(self, answer: Answer) -> Answer:
        if answer.of("fenced"):
            raise SshError("another worker has taken over this site")
        for frame in answer.of("unreadable"):
            raise self._unreadable(frame.text)
        return answer

    def _unreadable(self, words: str) -> SpoolError:
        cause = words.strip().rpartition("\n")[2][-300:] or "Permission denied"
        return SpoolError(f"cannot read the spool {self.path}: {cause}")

    async def call(self, lines: Iterable[str], *, prefer_sh: bool = False) -> Answer:
        """Run lines that may use the functions of spool.sh. Raises SshError unless they ran to their end."""
        async with self.shells.shell() as shell:
            script, limit = self._script([*lines, "say done"]), self._site.settings.query_timeout
            answer = self._checked(await shell.run(script, limit, prefer_sh=prefer_sh))
        if not answer.of("done"):
            raise SshError(f"a command on the login node did not finish (status {answer.status})")
        return answer

    async def call_for(self, seconds: float, lines: Iterable[str]) -> Answer:
        """Like `call`, but if the time runs out, return what has been printed until then."""
        async with self.shells.shell() as shell:
            return self._checked(await shell.run(self._script(lines), seconds))

    async def run(self, line: str, *, fenced: bool = False) -> CommandResult:
        """Run a scheduler command."""
        limit = self._site.settings.query_timeout
        lines = [*["fence"] * fenced, f"run {quote(line)}", "say done"]
        async with self.shells.shell() as shell:
            answer = self._checked(await shell.run(self._script(lines), limit))
        if not answer.of("done"):
            cause = f"no answer within {limit:g} s" if answer.status == KILLED else "the command was cut off"
            raise SchedulerError(f"{line.strip()[:60]}: {cause}")
        (out,), (err,) = answer.of("out"), answer.of("err")
        return CommandResult(int(err.fields[0]), out.text, err.text)

    async def act(self, line: str) -> CommandResult:
        """Run a scheduler command that changes something, unless the lease has moved on."""
        return await self.run(line, fenced=True)

    async def submit(self, shell: Shell, batch: Sequence[Submission]) -> Submitted:
        wrapper_text = remote_file("spool/scripts/wrapper.sh")
        wrapper = f"{self.path}/wrapper-{hashlib.sha256(wrapper_text.encode()).hexdigest()[:12]}.sh"
        lines = [
            f"hb_expiry={int(self.shells.login_info.now() + EXPIRY)} hb_wrapper={quote(wrapper)}",
            f"hb_cap_refusal={quote(self.executor.cap_refusal)}",
            f"hb_wrapper_text={quote(wrapper_text)}",
            self.executor.submit_prelude,
            remote_code("spool/scripts/submit.sh"),
            *self._making_directories(batch),
            *self.evidence(()),
        ]
        faults: dict[str, Exception] = {}
        for one in batch:
            try:
                arguments = self._submit_arguments(one, wrapper)
            except Exception as error:
                faults[one.allocation.uid] = error
                continue
            if one.manifest:
                lines.append(join(["keep_manifest", one.job.uid, json.encode(one.manifest).decode()]))
            lines += [f"say next {one.allocation.uid}", join(["submit", *arguments])]
        script = self._script([*lines, "end_batch", "say done"], submitting=True)
        limit = self._site.settings.submit_timeout
        answer = self._checked(
            await shell.run(script, limit, in_one_piece=True, prefer_sh=not shell.needs_bash)
        )
        results: dict[str, SubmitResult] = {}
        for frame in answer.of("receipt"):
            uid = frame.fields[0]
            try:
                results[uid] = records.submit_result(self.executor, uid, frame.text)
            except Exception as error:
                results[uid], faults[uid] = Unclear("its answer could not be read"), error
        for frame in answer.of("unwritten"):
            results[frame.fields[0]] = Deferred("the spool on the cluster cannot be written")
        for frame in answer.of("packed"):
            results[frame.fields[0]] = Rejected("the spool shows that the job has already ended")
        unwritable, reached = bool(answer.of("unwritable")), answer.of("next")
        if not answer.of("done") and not unwritable:
            if not reached:
                shell.close()  # A new shell reads the cluster's clock again.
                raise SshError(f"the batch expired or was cut off before it began (status {answer.status})")
            results.setdefault(reached[-1].fields[0], Unclear("the submit command gave no answer in time"))
        await self._drop_refused(shell, batch, results)
        return Submitted(results, unwritable, faults)

    async def _drop_refused(
        self, shell: Shell, batch: Sequence[Submission], results: Mapping[str, SubmitResult]
    ) -> None:
        """Remove the script and the variables of each submission that made no job.

        A job that has to wait may leave for another site while this one cannot be reached.
        """
        files = [
            f"{one.allocation.uid}/{name}.{one.number}"
            for one in batch
            if isinstance(results.get(one.allocation.uid), Deferred | Rejected)
            for name in ("script", "launch")
        ]
        if files:
            await shell.run(self._script(_calls("drop", files)), self._site.settings.query_timeout)

    def _submit_arguments(self, one: Submission, wrapper: str) -> list[str]:
        plan, submission = one.plan, self.executor.for_wrappers(one.plan.submission)
        return [
            *(one.allocation.uid, str(one.number), plan.paths.workdir, plan.spec.job.script),
            launch.launch_file(plan, self.executor.job_shell, one.number, one.dropped),
            launch.batch_script(plan, self.executor.job_shell, submission, wrapper, one.number),
            *(
                launch.batch_name(plan, self.executor.job_shell, one.number),
                submission.log,
                *submission.argv,
            ),
        ]

    def _making_directories(self, batch: Sequence[Submission]) -> list[str]:
        """A default working directory and the tenant's above it are private. Others follow the umask."""
        others: dict[str, list[str]] = {}
        for one in batch:
            if (workdir := one.plan.paths.workdir) != one.plan.private_workdir:
                others.setdefault(workdir, []).append(one.allocation.uid)
        defaults = [one.plan.private_workdir for one in batch if one.plan.private_workdir]
        tenants = sorted(set(map(posixpath.dirname, defaults)))
        lines = [join(["begin", *(one.plan.spec.log_dir for one in batch), *tenants, *defaults])]
        if tenants:  # An earlier release may have made them. The jobs need not wait for this.
            lines.append(f"{join(['chmod', 'go=', '--', *tenants])} &")
        if others:
            # If making them all at once hangs, each is made by itself, to find out which ones hang.
            apart = " ".join(f"{join(['name_if_hung', path, *uids])} &" for path, uids in others.items())
            lines += [
                f"hb_mkdir_limit={min(_WORKDIR_TIMEOUT, self._site.settings.submit_timeout / 3):.3f}",
                remote_code("spool/scripts/make_workdirs.sh"),
                # That may take longer than `SOFT_LIMIT` in ssh/shell.py, which sets $hb_late. It is cleared,
                # or the batch's other jobs would be skipped every time.
                f"{join(['make_workdirs', *others])} || {{ hb_hung=$({apart} wait); hb_late=; }}",
            ]
        return lines

    async def probe(self, files: int = 1) -> str | None:
        """Why the spool cannot be listed or has no room for so many files, or None if all is well."""
        try:
            await self.inbox()
            answer = await self.call([f"probe {files}"])
        except SpoolError as error:
            return str(error)
        if answer.of("writable"):
            return None
        # Only the reason is kept, so that the message is the same whichever file did not fit.
        return f"cannot write to {self.path}: {answer.of('probe')[0].text.strip().rpartition(': ')[2]}"

    async def inbox(self) -> list[str]:
        """The names of all the records that wait. Raises SpoolError unless the listing is complete."""
        async with self.shells.shell() as shell:
            answer = await shell.run(
                self._script(["inbox"]), self._site.settings.query_timeout, prefer_sh=True
            )
        listed = "".join(frame.text for frame in self._checked(answer).of("inbox"))
        if not answer.of("complete"):
            raise self._unreadable(listed if answer.status == 2 else "the listing did not finish")
        return [name for name in listed.split("\n") if name]

    async def wrapper_records(self) -> list[WrapperRecord]:
        """The records in the inbox. Raises SpoolError unless the listing is complete."""
        return [record for name in await self.inbox() if (record := records.wrapper_record(name))]

    async def tidy(self, stored: Sequence[str], ended: Sequence[tuple[str, int | None]]) -> bool:
        """Discard records that are stored, and keep jobs and tasks that have ended from starting again.

        Returns False if the spool had no room to do the latter for them all.
        """
        parts = zip_longest(chunked(stored, _JOBS_PER_CALL), chunked(ended, _JOBS_PER_CALL), fillvalue=())
        sealed = True
        for names, runs in parts:
            seals = [join(["seal", uid, suffix(index)]) for uid, index in runs]
            scrubs = _calls("scrub", [uid for uid, index in runs if index is None])
            # An array may go on for long, and until then each finished task keeps only `run` and `closed`.
            drops = _calls("drop", [f"{uid}/report.{index}.1" for uid, index in runs if index is not None])
            lines = [
                "require_spool",
                *self.evidence(names),
                *seals,
                *_calls("discard", names),
                *scrubs,
                *drops,
            ]
            sealed &= not (await self.call(lines, prefer_sh=True)).of("unsealed")
        return sealed

    async def locks(self, wanted: Mapping[str, str | None]) -> dict[str, RunLock]:
        """Take each uid's run lock for the given holder if it is free. With None for a holder, only look.

        A lock that could not be taken is left out.
        """
        locks = {}
        for some in chunked(wanted.items(), _JOBS_PER_CALL):
            folders = _calls("folders", [uid for uid, holder in some if holder])
            marks = (join(["mark", uid, holder or ""]) for uid, holder in some)
            # The serial is written with the locks. If the database is later restored and no longer knows why
            # a lock was taken, the spool's higher serial reveals the restore.
            answer = await self.call(["fence", *(self.evidence(()) if folders else ()), *folders, *marks])
            for frame in answer.of("mark"):
                uid, holder, started, closed = frame.fields
                if holder != "-" or wanted[uid] is None:
                    tasks = frozenset(map(int, frame.text.split()))
                    locks[uid] = RunLock(
                        None if holder == "-" else holder, started == "1", closed == "1", tasks
                    )
        return locks

    async def copy_logs(self, runs: Iterable[tuple[str, int | None]]) -> None:
        """Add what the scheduler has printed about these jobs and tasks to their standard error."""
        await self._on_job_files("copy_log", runs)

    async def _on_job_files(
        self, function: str, runs: Iterable[tuple[str, int | None]], *more: str
    ) -> list[Frame]:
        """Call a function for each job or task, and leave out those whose files hang."""
        left, frames, hung = [run for run in runs if run not in self._hung_files], [], 0
        while left and hung < _MAX_HUNG_FILES:
            lines = [f"say next\n{join([function, uid, suffix(index), *more])}" for uid, index in left]
            answer = await self.call_for(_FILE_TIMEOUT, [*lines, "say done"])
            frames += answer.frames
            if answer.of("done"):
                break
            if not (begun := len(answer.of("next"))):
                raise SshError(f"a command on the login node did not begin (status {answer.status})")
            if begun == 1:  # It had all the time to itself. Any later one may only have been interrupted.
                self._hung_files.append(left[0])
                hung += 1
            left = left[max(1, begun - 1) :]
        return frames

    async def stderr_tails(self, wanted: Mapping[str, int | None]) -> dict[str, str]:
        if not wanted:
            return {}
        frames = await self._on_job_files("stderr_tail", wanted.items(), str(TAIL_BYTES))
        # A tail that was cut starts at its first whole line.
        return {
            frame.fields[0]: (len(frame.body) == TAIL_BYTES and frame.text.partition("\n")[2]) or frame.text
            for frame in frames
            if frame.kind == "tail"
        }

    async def untouched(self, seconds: float) -> list[str]:
        """The uids whose folders have not changed for so long."""
        answer = await self.call([f"untouched {math.ceil(seconds / 60)}"])
        return [uid for frame in answer.of("untouched") for uid in FOLDER.findall(frame.text)]

    async def sweep(self, uids: Sequence[str]) -> bool:
        return bool((await self.call([join(["sweep", *uids])])).of("swept"))
