"""A job's input and output files."""

import base64
from typing import Annotated, Literal

from broker.messages.fields import JobId, Line, Name, Open, Strict, Text, doc


def _inside(field: str, path: str) -> None:
    if path.startswith("/") or ".." in path.split("/"):
        raise ValueError(f"`{field}` must be relative and hold no `..`, but is {path!r}")


class Input(Strict, kw_only=True):
    """A file or folder to put in the working directory before the job is submitted."""

    path: Annotated[Line, doc("Where it goes, relative to the working directory. A folder ends in `/`.")]
    text: Annotated[Text | None, doc("The file's content, as UTF-8.")] = None
    base64: Annotated[str | None, doc("The file's content, in base64.")] = None
    store: Annotated[Name | None, doc("The named store to fetch it from.")] = None
    key: Annotated[Line | None, doc("Its key in the store. A folder's key ends in `/`.")] = None
    from_job: Annotated[
        JobId | None, doc("A job in `after` whose stored outputs to fetch, wherever they are.")
    ] = None
    output: Annotated[
        Line | None,
        doc("With `from_job`: only this file or folder, by its path in that job's working directory."),
    ] = None
    empty_folder: Annotated[bool, doc("Make a folder at `path`, and put nothing in it.")] = False
    executable: Annotated[bool, doc("Whether to make the files executable.")] = False

    def __post_init__(self) -> None:
        _inside("path", self.path)
        if [self.text, self.base64, self.store, self.from_job, self.empty_folder or None].count(None) != 4:
            raise ValueError(
                "an input needs exactly one of `text`, `base64`, `store`, `from_job` and `empty_folder`"
            )
        if self.output is not None and self.from_job is None:
            raise ValueError("`output` needs `from_job`")
        _inside("output", self.output or "")
        if (self.store is None) != (self.key is None):
            raise ValueError("`store` and `key` go together")
        if self.key is not None:
            _inside("key", self.key)
        elif not (self.empty_folder or self.from_job) and self.path.rpartition("/")[2] in ("", "."):
            raise ValueError(f"`path` must name a file for `text` or `base64`, but is {self.path!r}")
        if self.base64 is not None:
            self.base64 = "".join(self.base64.split())  # Most encoders wrap their lines.
            try:
                self.content()
            except ValueError as error:
                raise ValueError(f"`base64` is not base64: {error}") from None

    def content(self) -> bytes:
        """The bytes of an inline input."""
        if self.base64 is not None:
            return base64.b64decode(self.base64, validate=True)
        return (self.text or "").encode()


class Output(Strict, kw_only=True):
    """Files to put in a store when the job ends. By default that is so whether it succeeded or not."""

    glob: Annotated[Line, doc("Which files or folder, in the working directory. `**` crosses folders.")]
    store: Annotated[Name, doc("The named store to put them in.")]
    prefix: Annotated[
        Line | None,
        doc(
            "Put before each file's path to make its key. Default: `<job_id>/`, or `<tenant>/<job_id>/` in a "
            "store that tenants share."
        ),
    ] = None
    overwrite: Annotated[
        Literal["if_completed", "always"],
        doc("When a file may replace one that is in the store. Otherwise it is stored beside that one."),
    ] = "if_completed"
    best_effort: Annotated[
        bool, doc("Let the job complete although a match, such as a link that leads elsewhere, is `skipped`.")
    ] = False
    required: Annotated[bool, doc("Fail the job, with the reason `missing_output`, if no file matches.")] = (
        False
    )
    only_on_success: Annotated[bool, doc("Store these files only if the job completes.")] = False

    def __post_init__(self) -> None:
        _inside("glob", self.glob)
        _inside("prefix", self.prefix or "")


class StoredFile(Open, kw_only=True):
    """One collected output."""

    store: Annotated[str, doc("The store that holds it.")]
    key: Annotated[str, doc("Its key there.")]
    size: Annotated[int, doc("Its size in bytes.")]
    path: Annotated[str | None, doc("Its path in the working directory.")] = None
    instead_of: Annotated[
        str | None, doc("The key that it would have had, had another file not been there already.")
    ] = None


class Collected(Open, kw_only=True):
    """What was stored when the job ended."""

    count: Annotated[int, doc("How many files were stored.")]
    size: Annotated[int, doc("Their total size in bytes.")]
    files: Annotated[
        list[StoredFile], doc("The files. An event lists the first 20, and `get` 10 MiB of them.")
    ]
    set_aside: Annotated[int, doc("How many of them have `instead_of`. Those are listed first.")] = 0
    unmatched: Annotated[list[str], doc("The globs that matched no file.")] = []
    missing: Annotated[list[str], doc("Those of them that were `required`.")] = []
    skipped: Annotated[
        list[str], doc("Up to 20 matches that could not be stored as they are, each with the reason.")
    ] = []
    error: Annotated[str | None, doc("Why some were not stored. They are still on the cluster.")] = None
