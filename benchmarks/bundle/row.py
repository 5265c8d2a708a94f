"""Measures one row briefly, and writes its record after every trial: `python -m benchmarks.bundle.row`.

A trial that fails costs only the figures that need it.
"""

import argparse
import dataclasses
import json
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import machine, report
from benchmarks.rows import ahead, training, transfer, wide
from benchmarks.runner import Runner, Trial, TrialError, Values

Measure = Callable[[Runner], list[report.Figure]]

ON_A_GPU: dict[str, Measure] = {
    "transfer": lambda runner: transfer.figures(runner, "cuda", seconds=2),
    "ahead": lambda runner: ahead.figures(runner, "cuda", steps=100),
    "training": lambda runner: training.figures(runner, "cuda", seconds=2),
    "wide": lambda runner: wide.figures(runner, wide.WORKERS),
}
ON_THE_CPU: dict[str, Measure] = {
    "transfer": lambda runner: transfer.figures(runner, "cpu"),
    "ahead": lambda runner: ahead.figures(runner, "cpu"),
    "training": lambda runner: training.figures(runner, "cpu", cases=1),
    "wide": lambda runner: wide.figures(runner, workers=2),
}


class Recorder(Runner):
    """Runs each trial once. The values of one that fails are NaN."""

    def __init__(self, record: Path, quick: bool) -> None:
        super().__init__(1, quick)
        self.setting = machine.describe() | {"repeats": 1, "quick": quick}
        self.failures: list[str] = []
        self._record = record
        self._started = time.perf_counter()

    def compare(self, trial: Trial, contestants: Sequence[str], **arguments: Any) -> dict[str, Values]:
        results: dict[str, Values] = {}
        for name in contestants:
            try:
                results[name] = self.run(trial, name, **arguments)
            except TrialError as error:
                print(error.output, file=sys.stderr)
                self.failures.append(str(error))
                results[name] = defaultdict(lambda: math.nan)
            self.save([])
        return results

    def save(self, rows: list[report.Row]) -> None:
        """In the form that `python -m benchmarks --json` writes."""
        self.setting["seconds"] = round(time.perf_counter() - self._started)
        document = {"setting": self.setting, "rows": [row.as_json() for row in rows], "trials": self.trials}
        self._record.write_text(json.dumps(document, indent=2) + "\n")


def measured(figures: list[report.Figure]) -> list[report.Figure]:
    """Without what failed trials gave. A target on a ratio goes with its rival."""
    kept = []
    for figure in figures:
        if math.isnan(figure.rival_value or 0):
            target = figure.target if figure.target and figure.target.on == "value" else None
            figure = dataclasses.replace(figure, rival=None, rival_value=None, target=target)
        if not math.isnan(figure.value):
            kept.append(figure)
    return kept


def measure_row(name: str, measure: Measure, record: Path, quick: bool) -> bool:
    """Whether every trial gave its values."""
    runner = Recorder(record, quick)
    figures = measured(measure(runner))
    row = report.Row(name, figures, "measured" if figures else "failed", "; ".join(runner.failures) or None)
    runner.save([row])
    print(report.render(runner.setting, [row]))
    return not runner.failures


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bundle.row", description=__doc__)
    parser.add_argument("row", choices=ON_A_GPU)
    parser.add_argument("record", type=Path)
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args()
    measure = (ON_THE_CPU if args.cpu else ON_A_GPU)[args.row]
    return int(not measure_row(args.row, measure, args.record, quick=args.cpu))


if __name__ == "__main__":
    sys.exit(main())
