"""What the GPU bundle does when things fail. `make test-gpu-bundle` runs the bundle itself."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from benchmarks.bundle import row  # noqa: E402
from benchmarks.rows import transfer  # noqa: E402
from benchmarks.runner import TrialError  # noqa: E402

pytestmark = pytest.mark.long

# In a process of its own, since it ends all of its descendants.
RUN_STEPS = """
import json, pathlib, sys
from benchmarks.bundle.steps import Step, run_all
steps = [Step(name, limit, ["sh", "-c", code], *rest) for name, limit, code, *rest in json.loads(sys.argv[1])]
sys.exit(not run_all(steps, pathlib.Path(sys.argv[2]), float(sys.argv[3])))
"""


def run_steps(folder, *steps, seconds=50):
    """The exit status, and the summary's lines without their times."""
    command = [sys.executable, "-c", RUN_STEPS, json.dumps(steps), str(folder), str(seconds)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert not result.stderr
    summary = (folder / "report.txt").read_text().partition("== summary\n")[2]
    return result.returncode, [line.rpartition(" (")[0] for line in summary.splitlines()]


def test_steps_go_on_after_a_failure_and_leave_no_process(tmp_path):
    status, summary = run_steps(
        tmp_path,
        ("crash", 20, "echo the reason >&2; exit 3"),
        ("hang", 2, f"trap '' TERM; (setsid sleep 50 & echo $! >{tmp_path}/orphan); echo so far; sleep 50"),
        ("idle", 20, "echo 9 skipped", "passed"),
        ("good", 20, f"grep -q 'so far' {tmp_path}/report.txt && echo 9 passed", "passed"),
    )
    assert status == 1
    assert summary == [
        "crash: FAILED, exited with status 3",
        "hang: FAILED, did not finish in 2 s",
        "idle: FAILED, did not print 'passed'",
        "good: ok",
    ]
    assert "== crash\nthe reason\n" in (tmp_path / "log.txt").read_text()
    assert not psutil.pid_exists(int((tmp_path / "orphan").read_text()))


def test_the_whole_run_has_a_limit_too(tmp_path):
    status, summary = run_steps(tmp_path, ("slow", 50, "sleep 50"), ("late", 50, "true"), seconds=1)
    assert status == 1 and summary[0].startswith("slow: FAILED, did not finish")
    assert summary[1] == "late: FAILED, had no time left"


@pytest.mark.parametrize(
    ("failing", "expected"),
    [
        ("DataLoader", [("ceiling", "met"), (None, None)]),
        ("ceiling", [(None, "met"), ("DataLoader", "MISSED")]),
        ("Stoker", []),
    ],
)
def test_a_failed_trial_costs_only_its_own_figures(tmp_path, monkeypatch, failing, expected):
    record, saved = tmp_path / "transfer.json", []

    def execute(command, log):
        saved.append(len(json.loads(record.read_text())["trials"]) if record.exists() else 0)
        if json.loads(command[-2])["contestant"] == failing:
            raise TrialError(f"{failing} crashed", "")
        Path(command[-1]).write_text(json.dumps({"GB/s": 50}))

    monkeypatch.setattr("benchmarks.runner.execute", execute)
    assert not row.measure_row("transfer", lambda runner: transfer.figures(runner, "cuda"), record, False)
    (result,) = json.loads(record.read_text())["rows"]
    assert [(figure["rival"], figure["result"]) for figure in result["figures"]] == expected
    assert result["reason"] == f"{failing} crashed"
    assert saved[-1] == (2 if failing == "ceiling" else 1)
