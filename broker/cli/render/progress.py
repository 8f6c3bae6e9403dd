"""A progress bar on standard error, when that is a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from broker.cli.render import output


class Progress:
    def __init__(self, doing: str, total: int) -> None:
        self.doing = doing
        self.done = 0
        self.total = total
        self.detail = Text()
        self.shown = False
        self._spinner = Spinner("line" if output.err.options.ascii_only else "dots", style="cyan")

    def __rich__(self) -> Table:
        row = Table.grid(padding=(0, 1))
        if self.total > 1:
            bar = ProgressBar(self.total, self.done, width=24, complete_style="cyan")
            row.add_row(
                self._spinner, output.text(self.doing), bar, f"{self.done:,}/{self.total:,}", self.detail
            )
        else:
            row.add_row(self._spinner, output.text(self.doing), self.detail)
        return row

    def say(self, *parts: output.Cell) -> None:
        """Like `output.say`, but above the bar if both are on a terminal."""
        (output.note if self.shown and output.out.is_terminal else output.say)(*parts)


@contextmanager
def progress(doing: str, total: int, *, wanted: bool = True) -> Iterator[Progress]:
    state = Progress(doing, total)
    state.shown = wanted and output.err.is_interactive
    if not state.shown:
        yield state
        return
    with Live(state, console=output.err, transient=True, refresh_per_second=8, redirect_stdout=False):
        yield state
