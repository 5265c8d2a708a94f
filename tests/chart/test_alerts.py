"""`promtool test rules` on the chart's alerts. Series have a value a minute: `a+bxn` takes n steps of b."""

import json
import re

import pytest
from scraping import POOL, run

from stoker.profiling.logbooks import LOADER_NAME


def series(name, values, instance="a", job=POOL, **labels):
    text = ", ".join(
        f'{key}="{value}"' for key, value in {"job": job, "instance": instance, **labels}.items()
    )
    return {"series": f"stoker_worker_{name}{{{text}}}", "values": values}


def trainer(values, cause="workers", instances="ab", **labels):
    """Its minute is shared among the workers."""
    share = f"0+{60 / len(instances)}x60"
    return [
        *(series("trainer_seconds_total", share, each, loader="train", **labels) for each in instances),
        *(
            series("trainer_wait_seconds_total", values, each, loader="train", cause=cause, **labels)
            for each in instances
        ),
    ]


def memory(active, idle=0, ended="0x60"):
    return [
        series("job_memory_limit_bytes", "100x60"),
        *(series("job_memory_bytes", f"{active / 2}x60", source=name, state="active") for name in "xy"),
        series("job_memory_bytes", f"{idle}x60", source="z", state="idle"),
        series("job_evictions_total", ended, reason="too_large"),
        series("job_evictions_total", "0+1x60", reason="memory"),
    ]


def starts(values, state="cold", instances="a"):
    return [series("starts_total", values, each, state=state) for each in instances]


def profiled(values, instance="a"):
    return [series("busy_seconds_total", values, instance, loader=LOADER_NAME)]


def restarts(values, reason):
    return [series("executor_restarts_total", values, reason=reason)]


def running(busy, executors, **labels):
    return [
        series("busy_seconds_total", f"0+{60 * busy}x60", loader="train", **labels),
        series("executors", f"{executors}x60"),
    ]


def scraped(values, instance):
    return [{"series": f'up{{job="{POOL}", instance="{instance}"}}', "values": values}]


def started(values, instance="a"):
    return [series("start_time_seconds", values, instance)]


RESTARTED, UNREACHABLE = "StokerWorkerRestarted", "StokerWorkerUnreachable"
STARVED, NO_READY = "StokerTrainersStarved", "StokerNoReadyWorkers"
CRASHING, MEMORY, COLD = "StokerExecutorsCrashing", "StokerMemoryPressure", "StokerRepeatedColdStarts"

# At the 60th minute. With words from what the alert must say.
FIRING = {
    "too few workers": (STARVED, trainer("0+15x60"), ["50%", "train", "add replicas"]),
    "one of many runs of a name": (
        STARVED,
        trainer("0+15x60", run="big")
        + running(7.5, 8, run="big")
        + [each for run in "uvwxyz" for each in trainer("0x60", run=run)],
        ["50%", "train of the run big (", "About 8 more executors"],
    ),
    "a trainer with no run": (STARVED, trainer("0+24x60") + running(7.9, 8), ["train (", "About 32 more"]),
    "idle executors": (STARVED, trainer("0+15x60") + running(1, 8), ['`stoker profile` on it."']),
    "a restart": (RESTARTED, started("100x40 stale _ 2600x17"), ["1 time(s)", "describe pod a"]),
    "a crash loop": (UNREACHABLE, [series("ready", "1x60"), *scraped("1x40 0x19", "b")], ["describe pod b"]),
    "a slow link": (STARVED, trainer("0+6x60", "network"), ["20%", "faster link"]),
    "slow copies": (STARVED, trainer("0+6x60", "device"), ["Copies to the GPU"]),
    "an endless set-up": (STARVED, trainer("0+30x60", "setup"), ["`preload`"]),
    "all unready": (NO_READY, [series("ready", "1x50 0x9", each) for each in "ab"], ["-n ml get pods"]),
    "pods gone": (NO_READY, [series("ready", "1x50 stale")], [POOL]),
    "only another pool": (NO_READY, [series("ready", "1x60", job="ml/other")], [POOL]),
    "crashes": (CRASHING, restarts("0x50 1+1x9", "crash"), ["OOM kills"]),
    "timeouts": (CRASHING, restarts("0x50 1+1x9", "timeout"), ["sample_timeout"]),
    "jobs in use": (MEMORY, memory(active=95), ["resources.limits.memory"]),
    "a job was ended": (MEMORY, memory(active=10, ended="0x45 1x14"), ["on a "]),
    "never warm": (COLD, starts("0+0.1x60"), ["6 jobs", "`key`"]),
    "another is profiled": (COLD, starts("0+0.1x60") + profiled("1x60", "b"), ["6 jobs"]),
}
QUIET = {
    "5% on each of eight workers": (STARVED, trainer("0+0.375x60", instances="abcdefgh")),
    "a short stall": (STARVED, trainer("0x54 30+30x5")),
    "another pool starves": (STARVED, trainer("0+15x60", job="ml/other")),
    "one is ready": (NO_READY, [series("ready", "0x60"), series("ready", "1x60", "b")]),
    "a short gap": (NO_READY, [series("ready", "1x57 0x2")]),
    "a rollout": (RESTARTED, started("100x50 stale") + started("_x50 3000x10", "b")),
    "an old restart": (RESTARTED, started("100x10 700x49")),
    "a pod that starts": (UNREACHABLE, [series("ready", "1x60"), *scraped("_x55 0x5", "b")]),
    "all are down, which has its own alert": (UNREACHABLE, scraped("0x60", "b")),
    "one bad sample": (CRASHING, restarts("0x55 3x4", "crash")),
    "old crashes": (CRASHING, restarts("0+5x30 150x29", "crash")),
    "replaced for memory": (CRASHING, restarts("0+5x60", "memory")),
    "idle jobs fill it": (MEMORY, memory(active=50, idle=49)),
    "one job on many workers": (COLD, starts("0x30 1x29", instances="abcdefgh")),
    "three profiles on release 0.1": (COLD, starts("0x5 2 4 6x52") + profiled("_x6 1x16 stale")),
    "warm starts": (COLD, starts("0+9x60", "warm")),
}


@pytest.fixture
def failures(chart, tmp_path):
    """What promtool says of each case that does not meet `expectation(alert)`."""

    def test(cases, expectation):
        tests = [
            {"name": name, "interval": "1m", "input_series": inputs, **expectation(alert)}
            for name, (alert, inputs, *_) in cases.items()
        ]
        (tmp_path / "rules.json").write_text(json.dumps(chart["PrometheusRule"]["spec"]))
        (tmp_path / "test.json").write_text(json.dumps({"rule_files": ["rules.json"], "tests": tests}))
        result = run("promtool", "test", "rules", tmp_path / "test.json")
        _, *parts = re.split(r"^ +name: (.*),$", result.stdout + result.stderr, flags=re.MULTILINE)
        assert parts or result.returncode == 0, result.stdout + result.stderr
        return dict(zip(parts[::2], parts[1::2], strict=True))

    return test


def fires(alert):
    count = f'count(ALERTS{{alertname="{alert}", alertstate="firing", job="{POOL}", namespace="ml"}})'
    once = [{"labels": "{}", "value": 1}]
    return {"promql_expr_test": [{"expr": count, "eval_time": "60m", "exp_samples": once}]}


def is_quiet(alert):
    return {"alert_rule_test": [{"alertname": alert, "eval_time": "60m", "exp_alerts": []}]}


def test_alerts_fire_and_say_what_to_do(failures):
    assert failures(FIRING, fires) == {}
    shown = failures(FIRING, is_quiet)  # promtool prints the alerts that it did not expect
    for name, (_, _, words) in FIRING.items():
        assert all(word in shown[name] for word in words), shown[name]


def test_alerts_stay_quiet(failures):
    assert failures(QUIET, is_quiet) == {}


def test_each_alert_is_tried_both_ways(chart):
    (group,) = chart["PrometheusRule"]["spec"]["groups"]
    alerts = {rule["alert"] for rule in group["rules"]}
    assert alerts == {case[0] for case in FIRING.values()} == {case[0] for case in QUIET.values()}
