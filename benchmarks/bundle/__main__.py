"""Run the CUDA tests, the rows on a GPU and a race against DataLoader, in under 8 minutes.

The exit status is 1 if a step failed or ran out of time. A missed target is only reported.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.bundle.steps import Step, run_all

SECONDS = 450  # for all steps, which leaves 30 to install the wheels and to end the last step
CPU_PATIENCE = 3  # times each limit in a smoke run, which may share a few cores with other tests
ROW_SECONDS = {"transfer": 60, "ahead": 75, "training": 120, "wide": 40}
WORKLOADS = ("ready", "tiny", "text", "arrays", "jpeg", "nrrd")
TESTS = "tests/trainer_client/outputs"
# The image's other plugins would cost each process seconds.
PYTEST = (
    *("env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest", "--verbose", "--tb=short"),
    *("-p", "xdist.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider", f"{TESTS}/test_gpu.py"),
)


def plan(folder: Path, cpu: bool) -> list[Step]:
    python = sys.executable, "-m"
    loops = Step("loops", 20, [*python, "stoker", "--version"], r"(?m)^loops compiled")
    # Without a GPU the CUDA tests skip, so a few on the simulated one run beside them.
    which = [f"{TESTS}/test_simulated_gpu.py", "-k", "many"] if cpu else ["-n", "4"]
    tests = Step("tests", 90, [*PYTEST, *which], r"\d+ passed")
    rows = [
        Step(
            name, seconds, [*python, "benchmarks.bundle.row", name, f"{folder}/{name}.json", *["--cpu"] * cpu]
        )
        for name, seconds in ROW_SECONDS.items()
    ]
    race = [
        *python,
        "benchmarks.race",
        *WORKLOADS,
        "--only",
        "stoker,dataloader",
        "--json",
        f"{folder}/race.json",
    ]
    race += ["--repeats", "1", "--seconds", "0.1", "--quick"] if cpu else ["--repeats", "3", "--seconds", "1"]
    return [loops, tests, *rows, Step("race", SECONDS, race)]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 gpu-bundle", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the results")
    parser.add_argument("--only", metavar="A,B", help="steps; default: all")
    parser.add_argument(
        "--cpu", action="store_true", help="a smoke run with no GPU, whose figures do not count"
    )
    args = parser.parse_args()
    folder = args.folder.resolve()
    steps = {step.name: step for step in plan(folder, args.cpu)}
    names = args.only.split(",") if args.only else list(steps)
    if unknown := [name for name in names if name not in steps]:
        parser.error(f"no step is named {unknown[0]}; the steps are {', '.join(steps)}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{args.folder} cannot be the folder for the results: {error.strerror}")
    patience = CPU_PATIENCE if args.cpu else 1
    chosen = [steps[name]._replace(seconds=patience * steps[name].seconds) for name in names]
    return int(not run_all(chosen, folder, patience * SECONDS))


if __name__ == "__main__":
    sys.exit(main())
