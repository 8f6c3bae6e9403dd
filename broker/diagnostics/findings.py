"""What `hpc-broker check` finds."""

from typing import Literal

from msgspec import Struct


class Finding(Struct):
    subject: str
    check: str
    result: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str | None = None


class Report:
    """The findings about one server or login, in the order in which they were made."""

    def __init__(self, subject: str) -> None:
        self.subject = subject
        self.findings: list[Finding] = []

    def ok(self, check: str, detail: str) -> None:
        self.findings.append(Finding(self.subject, check, "ok", detail))

    def warn(self, check: str, detail: str, remedy: str) -> None:
        self.findings.append(Finding(self.subject, check, "warning", _one_line(detail), remedy))

    def fail(self, check: str, detail: str, remedy: str) -> None:
        self.findings.append(Finding(self.subject, check, "failed", _one_line(detail), remedy))


def _one_line(text: str) -> str:
    return " ".join(text.split())
