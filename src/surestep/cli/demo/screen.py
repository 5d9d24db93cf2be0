"""What the demo shows. It also has to read well in a log file, and in ASCII."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from surestep import Report
from surestep.cli.demo.curve import Curve
from surestep.errors import printable

_RECIPES = {
    "surestep": "surestep.guarded_step",
    "usual": "torch, usual: GradScaler, clip_grad_norm_",
    "tuned": "torch, hand-tuned: fused=True",
}


class Screen:
    def __init__(self, stderr: bool = False) -> None:
        self._console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)

    def complain(self, kind: str, message: str) -> None:
        """Print a message on one line, without wrapping it."""
        self._console.print(Text.assemble((f"{kind}: ", "bold red"), self._literal(message)), soft_wrap=True)

    def facts(self, facts: Mapping[str, str]) -> None:
        self._heading("surestep demo")
        table = Table.grid(Column(style="dim", overflow="fold"), Column(overflow="fold"), padding=(0, 2))
        for label, fact in facts.items():
            table.add_row(label, self._literal(fact))
        self._indented(table)
        self._console.print()

    def follow(self, reports: Iterable[Report], steps: int) -> None:
        """Run the training under a progress bar. Without a terminal, print ten progress lines."""
        live = self._console.is_interactive
        bar = Progress(
            TextColumn("  {task.completed:.0f}/{task.total}", table_column=Column(overflow="crop")),
            BarColumn(bar_width=24),
            TimeRemainingColumn(compact=True, table_column=Column(overflow="crop")),
            TextColumn("{task.description}", table_column=Column(overflow="crop", no_wrap=True)),
            console=self._console,
            transient=True,
            disable=not live,
            refresh_per_second=4,  # drawing takes time from the training
        )
        with bar:
            task = bar.add_task("compiling kernels, once per machine", total=steps)
            for report in reports:
                bar.update(task, completed=report.updates, description=f"loss {report.loss:.2f}")
                milestone = report.updates in (1, steps) or report.updates % max(steps // 10, 1) == 0
                if not report.applied or (milestone and not live):
                    self._console.print(f"  {report}", soft_wrap=True)
        if not live:
            self._console.print()

    def losses(self, reports: Sequence[Report], seconds: float, held_out: float | None) -> None:
        applied = [report for report in reports if report.applied]
        last = applied[-max(len(applied) // 20, 1) :]  # one window alone is too noisy to go by
        final = sum(report.loss * report.weight for report in last) / sum(report.weight for report in last)
        self._heading(
            f"Training loss {applied[0].loss:.2f} to {final:.2f}"
            + ("" if held_out is None else f", held-out {held_out:.2f}"),
            f"{len(applied)} applied, {len(reports) - len(applied)} skipped, {seconds:.0f} s",
        )
        self._console.print(Curve([report.loss for report in applied]))
        self._console.print()

    def sample(self, lines: Iterable[str]) -> None:
        self._heading("What it writes now", "each line from nothing")
        for line in lines:
            self._indented(Text(self._literal(line), "green"))
        self._console.print()

    def times(self, ms: Mapping[str, float], rounds: int) -> None:
        self._heading("One update of these parameters", "unscale, check, clip, AdamW")
        numbers = (Column(justify="right", overflow="fold") for _ in range(2))
        table = Table.grid(Column(overflow="fold"), *numbers, padding=(0, 2))
        for name, label in _RECIPES.items():
            ours = name == "surestep"
            ratio = "" if ours else f"{ms[name] / ms['surestep']:.1f}x as long"
            table.add_row(label, f"{ms[name]:.2f} ms", ratio, style="cyan" if ours else None)
        self._indented(table)
        method = (
            f"Medians of {rounds} interleaved rounds, on copies, with random gradients. Most of this run "
            "was forward and backward; `surestep bench` times larger models."
        )
        self._indented(Text(method, "dim"))

    def _heading(self, title: str, remark: str = "") -> None:
        self._console.print(Text.assemble((title, "bold"), (f"  ({remark})" if remark else "", "dim")))

    def _indented(self, what: Text | Table) -> None:
        self._console.print(Padding(what, (0, 0, 0, 2), expand=False))

    def _literal(self, text: str) -> str:
        return printable(text, self._console.encoding)
