"""The soak's findings as text."""

import textwrap

from benchmarks.soak.gauges import RULE, UNITS, Trend
from benchmarks.soak.members import Trainer
from benchmarks.soak.run import Soak


def render(soak: Soak) -> str:
    faults = ", ".join(f"{count} {kind}" for kind, count in sorted(soak.faults.dealt.items()))
    lines = [
        *textwrap.wrap(
            f"{soak.seconds / 60:.1f} minutes on {soak.cores:.2f} cores. Faults: {faults or 'none'}.", 110
        ),
        "",
        f"{'trainer':20}{'batches checked':>16}{'processes':>11}{'longest pause':>15}{'hit rate':>10}",
        *map(_row, soak.trainers),
        "",
    ]
    if trends := soak.gauges.trends():
        lines += [*textwrap.wrap(f"{RULE} Of {len(trends)} such processes, these rose most:", 110)]
        lines += [_steepest(trends, gauge) for gauge in range(len(UNITS))]
        level = "level memory, descriptors and mappings, "
    else:
        lines.append("The run was too short to judge whether memory is level.")
        level = ""
    passed = f"PASSED: no wrong byte, each sample once and in order, {level}nothing left behind."
    return "\n".join([*lines, "", *([f"FAILED: {failure}" for failure in soak.failures] or [passed])])


def _row(trainer: Trainer) -> str:
    row = f"{trainer.name:20}{trainer.checked():16,}{trainer.lives:11}{trainer.longest_pause:13.1f} s"
    if resumes := trainer.resumes():
        return f"{row}{'':10}  resumed {resumes} times on another number of ranks"
    return row if (rate := trainer.hit_rate()) is None else f"{row}{rate:10.0%}"


def _steepest(trends: list[Trend], gauge: int) -> str:
    trend = max(trends, key=lambda trend: trend.quarters[-1][gauge] - trend.quarters[0][gauge])
    values = "".join(f"{quarter[gauge]:9.1f}" for quarter in trend.quarters)
    return f"  {UNITS[gauge]:14}{values}  {trend.name}"
