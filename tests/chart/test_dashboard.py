"""What each panel shows of a pool in each state. promtool evaluates the queries on written series."""

import json
import re

import pytest
from scraping import DOWN, FIRST_ROW, Dashboard, run

from stoker_protocol.messages.wire import CAUSES

MINUTES = 20
WORKERS = "ab"  # of 4 executors each


def series(name, values, **labels):
    return [(f"stoker_worker_{name}", labels, values)]


def counter(name, rate, **labels):
    """The pool's rate a second."""
    return series(name, [minute * 60 * rate / len(WORKERS) for minute in range(MINUTES + 1)], **labels)


def gauge(name, value, **labels):
    return series(name, [value] * (MINUTES + 1), **labels)


def trainer(run, busy, reuse=(0, 0, 0, 0), loader="train", **waited):
    rates = {"trainer_seconds": 1, "busy_seconds": busy, "demand_seconds": busy}
    rates |= {"samples": 10 * busy, "batch_bytes": 1000 * busy}
    rates |= zip(("cache_hits", "cache_misses", "share_hits", "share_misses"), reuse, strict=True)
    own = {"loader": loader, "run": run}
    made = [counter(f"{name}_total", rate, **own) for name, rate in rates.items()]
    made += [counter("trainer_wait_seconds_total", waited.get(each, 0), cause=each, **own) for each in CAUSES]
    for bound, rate in ("0.01", 0), ("0.1", 10 * busy), ("+Inf", 10 * busy):
        made.append(counter("sample_seconds_bucket", rate, le=bound, **own))
    return [each for some in made for each in some]


def worker(load=0, ready=1):
    return [
        ("up", {}, [1] * (MINUTES + 1)),
        *gauge("ready", ready),
        *gauge("executors", 4),
        *series("start_time_seconds", [1] * 5 + [1 + load] * (MINUTES - 4)),
        *gauge("job_memory_limit_bytes", 100),
        *gauge("job_memory_bytes", 0, source="(other)", state="idle"),
        *gauge("job_memory_bytes", 30 * load, source="Photos", state="active"),
        *gauge("backlog_tasks", 3 * load),
        *gauge("unsent_bytes", 5 * load),
        *counter("samples_total", 0, loader="(other)"),
        *counter("trainer_seconds_total", 0, loader="(other)"),
        *counter("setup_seconds_sum", 2 * load),
        *counter("setup_seconds_count", load),
        *(
            each
            for name, label, seen, unseen in [
                ("starts_total", "state", "cold", "warm"),
                ("job_evictions_total", "reason", "idle", "memory"),
                ("executor_restarts_total", "reason", "crash", "timeout"),
                ("errors_total", "kind", "sample", "job"),
                ("refused_connections_total", "reason", "auth", "mismatch"),
            ]
            for each in counter(name, load, **{label: seen}) + counter(name, 0, **{label: unseen})
        ),
    ]


def lost(inputs, up):
    """Since the last scrape, so that rates still have their samples."""
    return [
        (name, labels, [*values[:-1], up if name == "up" else "stale"]) for name, labels, values in inputs
    ]


BUSY = worker(1) + trainer("big", 6, (3, 1, 0, 5), workers=0.78) + trainer("small", 1)
# The series of each worker. All are pools of one Prometheus, so none may show another's.
STATES = {
    "healthy": [BUSY] * 2,
    "idle": [worker()] * 2,
    "down": [lost(BUSY, 0)] * 2,
    "gone": [lost(BUSY, "stale")] * 2,
    "never there": [],
    "half down": [BUSY, lost(BUSY, 0)],
    "unready": [worker(ready=0)] * 2,
    "one stream": [worker() + trainer("a", 1, workers=0.9)] * 2,
    "slow link": [worker() + trainer("a", 8, network=0.5)] * 2,
    "many small waits": [worker() + trainer("a", 1, workers=0.03, network=0.04, device=0.02)] * 2,
    "crowded out": [worker() + trainer("a", 8) + trainer("b", 0, workers=1)] * 2,
    "release 0.1": [worker() + trainer("", 7, workers=0.25)] * 2,
}


@pytest.fixture(scope="module")
def dashboard(chart):
    return Dashboard(chart)


@pytest.fixture(scope="module")
def shown(dashboard, tmp_path_factory):
    """By state, what `Dashboard.show` gives. promtool prints the results that it was not told to expect."""
    views = {state: {"job": state} for state in STATES} | {"one run": {"job": "healthy", "run": "small"}}
    views = {name: view | {"__rate_interval": "4m", "__range": "15m"} for name, view in views.items()}
    queries = list(dict.fromkeys(query for view in views.values() for query in dashboard.queries(**view)))
    inputs = [
        {
            "series": name + "{" + ", ".join(f'{key}="{text}"' for key, text in labels.items() if text) + "}",
            "values": " ".join(map(str, values)),
        }
        for state, workers in STATES.items()
        for instance, own in zip(WORKERS, workers, strict=False)
        for name, some, values in own
        for labels in [{"job": state, "instance": instance, **some}]
    ]
    asked = [{"expr": f"# {n}\n{query}", "eval_time": f"{MINUTES}m"} for n, query in enumerate(queries)]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": asked}
    path = tmp_path_factory.mktemp("dashboard") / "test.json"
    path.write_text(json.dumps({"tests": [test]}))
    result = run("promtool", "test", "rules", path)
    text, answers = result.stdout + result.stderr, {}
    found = re.findall(r'expr: "# (\d+)\\n.*\n\s*exp: ?nil\n\s*got:(.*)', text)
    assert len(found) == text.count("expr: ") > 0, text[:3000]
    for number, samples in found:
        answers[queries[int(number)]] = [
            (dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value))
            for labels, value in re.findall(r"\{([^}]*)\} ([^\s,]+)", samples)
        ]
    return {
        name: dashboard.show(lambda query: answers.get(query, []), **view) for name, view in views.items()
    }


def first_row(panels):
    return [panels[title] for title in FIRST_ROW]


def graphs(panels):
    return {title: values for title, values in panels.items() if title not in FIRST_ROW and values}


def test_a_healthy_pool_shows_two_runs_of_one_name_apart_and_nothing_that_is_all_zero(shown):
    expected = {
        "Workers": {"ready": 2},
        "Time spent waiting": {"train big": 0.78, "train small": 0},
        "Main cause": {"train big: workers": 0.78, "train small": "Not the data"},
        "More executors to end the wait": {"train big": 22, "train small": "None needed"},  # 6 * 78 / 22
        "Waiting, by cause": {"train big: workers": 0.78},
        "Executors": {"ready": 8, "busy": 7, "in demand": 7},
        "Busy executors, by worker": {"a": 0.875, "b": 0.875},
        "Backlog": {"tasks": 6},
        "Workers and loaders": {"ready workers": 2, "open loaders": 2},
        "Samples a second": {"train big": 60, "train small": 10},
        "Time for a sample": {
            f"train {run}: {name}": value
            for run in ("big", "small")
            for name, value in [("median", 0.055), ("99th percentile", 0.0991)]
        },
        "Hit rates": {"train big: cached": 0.75, "train big: shared": 0},
        "Bytes a second": {"train big": 6000, "train small": 1000},
        "Unsent bytes": {"a": 5, "b": 5},
        "Warm and cold starts": {"cold": 240},
        "Set-up time": {"mean": 2},
        "Memory, on the fullest worker": {"Photos": 30, "limit": 100},
        "Evictions": {"idle": 240},
        "Worker restarts": {"a": 1, "b": 1},
        "Executor restarts": {"crash": 240},
        "Errors": {"sample": 240},
        "Refused connections": {"auth": 240},
    }
    assert shown["healthy"] == {title: pytest.approx(values) for title, values in expected.items()}


def test_a_run_can_be_picked(shown):
    assert "train big" not in str(shown["one run"])
    assert shown["one run"]["Time spent waiting"] == {"train small": 0}


def test_an_idle_pool_shows_only_what_it_has(shown):
    assert first_row(shown["idle"]) == [{"ready": 2}, *[{"idle": "No trainer reports"}] * 3]
    assert graphs(shown["idle"]) == {
        "Executors": {"ready": 8},
        "Workers and loaders": {"ready workers": 2},
        "Memory, on the fullest worker": {"limit": 100},
    }


@pytest.mark.parametrize("state", ["down", "gone", "never there"])
def test_every_panel_says_that_the_workers_are_down(shown, state):
    panels, said = shown[state], {state: DOWN}
    assert first_row(panels) == [said | ({"not answering": 2} if state == "down" else {}), said, said, said]
    assert all(panels[title]["workers down"] == 1 for title in panels.keys() - FIRST_ROW)
    assert panels["Executors"]["ready"] == panels["Workers and loaders"]["ready workers"] == 0


def test_workers_that_are_missing_or_unready_are_counted(shown):
    assert shown["half down"]["Workers"] == {"ready": 1, "not answering": 1}
    assert shown["half down"]["Workers and loaders"]["workers not answering"] == 1
    assert shown["half down"]["Time spent waiting"]["train big"] == pytest.approx(0.78)
    said = {"unready": "No worker is ready"}
    assert first_row(shown["unready"]) == [said | {"not ready": 2}, said, said, said]
    assert shown["unready"]["Workers and loaders"] == {"ready workers": 0, "unready workers": 2}


@pytest.mark.parametrize(
    ("state", "cause", "more"),
    [
        ("one stream", "train a: workers", {"train a": "More would not help"}),
        ("slow link", "train a: network", {"train a": "More would not help"}),
        ("many small waits", "train a: network", {"train a": "More would not help"}),
        ("crowded out", "train b: workers", {"train a": "None needed", "train b": 1}),
        ("release 0.1", "train : workers", {"train ": 3}),
    ],
)
def test_executors_are_asked_for_only_where_they_would_help(shown, state, cause, more):
    assert cause in shown[state]["Main cause"]
    assert shown[state]["More executors to end the wait"] == more


def test_an_empty_result_never_looks_good(dashboard, shown):
    assert all(all(first_row(panels)) for panels in shown.values())
    for title in FIRST_ROW:
        defaults = dashboard.panels[title]["fieldConfig"]["defaults"]
        assert defaults["noValue"].startswith("Unknown")
        assert defaults["thresholds"]["steps"][0] == {"color": "orange", "value": None}


def test_panels_do_not_overlap(dashboard):
    panels = dashboard.json["panels"]
    cells = [
        (at["x"] + x, at["y"] + y)
        for at in (panel["gridPos"] for panel in panels)
        for x in range(at["w"])
        for y in range(at["h"])
    ]
    assert len(set(cells)) == len(cells) and max(cells)[0] < 24
    assert len({panel["id"] for panel in panels}) == len(panels)
