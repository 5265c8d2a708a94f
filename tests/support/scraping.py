"""Metrics as their readers get them: from `/metrics`, from the chart, and from a real Prometheus."""

import contextlib
import json
import math
import re
import shutil
import subprocess
import threading
import time
from pathlib import Path
from urllib.parse import urlencode

import psutil
import pytest
from coordination import wait_until
from prometheus_client.parser import text_string_to_metric_families
from workers import get

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts/stoker"
POOL = "ml/stoker"
HOSTILE = '[bold red]"},x="\\\n\x1b]0;title\x07\x1b[2J\u202e :smile: é'
HOSTILE_SHOWN = r'[bold red]"},x="\\n\x1b]0;title\x07\x1b[2J\u202e :smile: é'
FIRST_ROW = ("Workers", "Time spent waiting", "Main cause", "More executors to end the wait")
DOWN = "Workers are down"


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


def run(name, *arguments, **options):
    return subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)


def render(*flags, release="stoker"):
    result = run("helm", "template", release, CHART, "--namespace", "ml", *flags)
    assert result.returncode == 0, result.stderr
    return result.stdout


class Scrape:
    """`scrape(name, **labels)` is the sum of the series that match, of which there must be some."""

    def __init__(self, port, prefix):
        status, self.text = get(port, "/metrics")
        assert status == 200
        self.families = list(text_string_to_metric_families(self.text))
        self._prefix = prefix

    def series(self, name, **labels):
        samples = (sample for family in self.families for sample in family.samples)
        return [s for s in samples if s.name == self._prefix + name and labels.items() <= s.labels.items()]

    def __call__(self, name, **labels):
        found = self.series(name, **labels)
        assert found, f"no {name} with {labels}"
        return sum(sample.value for sample in found)

    def check(self):
        """Prometheus finds no fault with the format or the names, and the docs have each name and label."""
        result = run("promtool", "check", "metrics", input=self.text)
        assert result.returncode == 0, result.stdout + result.stderr
        docs = (ROOT / "docs/observability.md").read_text()
        for family in self.families:
            assert family.name.startswith(self._prefix)
            name = family.name + "_total" * (family.type == "counter")
            (row,) = re.findall(rf"^\|[^|]*`{name}`.*", docs, re.MULTILINE)
            for sample in family.samples:
                assert all(f"`{label}`" in row for label in sample.labels.keys() - {"le"}), row


def scrape(worker):
    return Scrape(worker.listening["metrics_port"], "stoker_worker_")


def scrape_when(worker, name, condition, **labels):
    """The first scrape whose sum for `name` meets `condition`."""

    def met():
        time.sleep(0.05)  # parsing is slow, and readings are taken only four times a second
        found = scrape(worker)
        return found.series(name, **labels) and condition(found(name, **labels)) and found

    return wait_until(met, f"{name} {labels} to be as expected")


class Trainer(contextlib.ExitStack):
    """Takes batches on a thread, and spends `step` seconds on each, until it is closed."""

    def __init__(self, loader, step=0.0):
        super().__init__()
        self.loader, self.step, self.taken = loader, step, []
        self._stop = threading.Event()
        thread = threading.Thread(target=self._train)
        thread.start()
        self.callback(thread.join)
        self.callback(self._stop.set)

    def _train(self):
        for batch in self.loader:
            self.taken.append(len(batch))
            if self._stop.wait(self.step):
                return


class Dashboard:
    """The chart's. It fills in variables, legends and value mappings as Grafana's manual says."""

    def __init__(self, chart):
        (self.json,) = map(json.loads, chart["ConfigMap"]["data"].values())
        self.panels = {each["title"]: each for each in self.json["panels"] if "targets" in each}

    @staticmethod
    def filled(text, **variables):
        variables = {"job": POOL, "loader": ".*", "run": ".*"} | variables
        return re.sub(r"\$(\w+)", lambda match: variables[match[1]], text)

    def queries(self, **variables):
        targets = [target for panel in self.panels.values() for target in panel["targets"]]
        return [self.filled(target["expr"], **variables) for target in targets]

    def show(self, ask, titles=None, **variables):
        """By panel and legend, the number or the words. `ask(query)` gives pairs of labels and value."""
        return {title: self._show(self.panels[title], ask, variables) for title in titles or self.panels}

    def _show(self, panel, ask, variables):
        mappings, shown = panel["fieldConfig"]["defaults"].get("mappings", []), {}
        words = {float(key): to["text"] for each in mappings for key, to in each["options"].items()}
        for target in panel["targets"]:
            parts = re.split(r"\{\{(\w+)\}\}", self.filled(target["legendFormat"], **variables))
            for labels, value in ask(self.filled(target["expr"], **variables)):
                legend = "".join(labels.get(part, "") if n % 2 else part for n, part in enumerate(parts))
                assert legend not in shown and math.isfinite(value), (panel["title"], legend, value)
                shown[legend] = words.get(value, value)
        return shown


class Prometheus(contextlib.ExitStack):
    """It scrapes `workers` often as the pool POOL, and evaluates `rules`."""

    def __init__(self, folder, workers, rules):
        super().__init__()
        self._targets = folder / "targets.json"
        self.discover(workers)
        job = {
            "job_name": POOL,
            "file_sd_configs": [{"files": [str(self._targets)], "refresh_interval": "1s"}],
        }
        timing = {"scrape_interval": "400ms", "scrape_timeout": "400ms", "evaluation_interval": "1s"}
        config = {"global": timing, "rule_files": ["rules.json"], "scrape_configs": [job]}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "rules.json").write_text(json.dumps(rules))
        flags = ["--config.file=config.json", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
        process = subprocess.Popen([program("prometheus"), *flags, "--log.level=warn"], cwd=folder)
        self.callback(process.wait)
        self.callback(process.kill)

        def listening():
            assert process.poll() is None, "Prometheus has exited"
            sockets = psutil.Process(process.pid).net_connections()
            return [each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN]

        (self._port,) = wait_until(listening, "Prometheus to listen")
        wait_until(lambda: get(self._port, "/-/ready")[0] == 200, "Prometheus to be ready")

    def discover(self, workers):
        """These are its targets from now on. It takes up to 5 seconds to notice."""
        targets = [f"127.0.0.1:{worker.listening['metrics_port']}" for worker in workers]
        draft = self._targets.with_suffix(".draft")
        draft.write_text(json.dumps([{"targets": targets}]))
        draft.replace(self._targets)

    def api(self, path, **parameters):
        status, text = get(self._port, f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, text
        return json.loads(text)["data"]

    def query(self, expression):
        """Pairs of labels and value."""
        result = self.api("query", query=expression)["result"]
        return [(each["metric"], float(each["value"][1])) for each in result]

    def wait(self, expression, what=None):
        """Until the expression has a result. A scrape that times out hides its series until the next."""
        return wait_until(lambda: time.sleep(0.05) or self.query(expression), what or expression)
