"""Runs the trials, and saves the record after each.

In a round, the contestants take turns on each workload, and each round starts with the next one. A contestant
with a service has its turns together at the round's end, so that the service is not there for the others'.
"""

import contextlib
import importlib.metadata
import json
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.race import isolation
from benchmarks.race.contestants import CEILING, CONTESTANTS, STOKER
from benchmarks.race.host import Host
from benchmarks.race.results import Document, Row
from benchmarks.race.table import short
from benchmarks.race.workloads import WORKLOADS
from benchmarks.runner import TrialError, UnavailableError

CONTENDER = 0.85  # a variant is repeated while it has this share of the speed of that peer's best
SLOW_SECONDS = 6  # a peer's trial that took this much longer than its clock runs once


def describe(workloads: list[str], contestants: list[str], **setting: Any) -> Document:
    """The record of a run that has not begun."""
    document = {
        "setting": machine.describe() | setting | {"took": 0, "finished": False},
        "workloads": {
            name: {
                key: getattr(WORKLOADS[name], key)
                for key in ("title", "headline", "limit", "batch_size", "workers")
            }
            for name in workloads
        },
        "contestants": {},
        "trials": [],
    }
    for name in contestants:
        module = CONTESTANTS[name]
        about = document["contestants"][name] = {
            "title": module.TITLE,
            "ordered": getattr(module, "ORDERED", True),
        }
        try:
            if name != STOKER:
                document["setting"]["versions"][module.PACKAGE] = importlib.metadata.version(module.PACKAGE)
            if has_service(name):
                isolation.wrapper()
        except importlib.metadata.PackageNotFoundError:
            about["skipped"] = f"{module.PACKAGE} is not installed"
        except UnavailableError as error:
            about["skipped"] = str(error)
    return document


def has_service(contestant: str) -> bool:
    return hasattr(CONTESTANTS[contestant], "start")


class Race:
    def __init__(self, document: Document, folder: Path, record: Path | None) -> None:
        self._document, self._folder, self._record = document, folder, record
        self._setting = document["setting"]
        self._hosts: dict[str, Host] = {}
        self._started = time.perf_counter()

    def run(self) -> None:
        names = [name for name, about in self._document["contestants"].items() if "skipped" not in about]
        forked = [name for name in names if not has_service(name)]
        try:
            for name in forked:
                self._host(name)
            for name in forked:  # no trial runs beside an import
                with contextlib.suppress(TrialError):  # its trials will report it
                    self._host(name).ask(None)
            for repeat in range(self._setting["repeats"]):
                first = repeat % max(1, len(forked))
                self._turns([*forked[first:], *forked[:first]], repeat)
                for name in filter(has_service, names):
                    self._turns([name], repeat)
                    self._close(name)
            self._setting["finished"] = True
        finally:
            for name in list(self._hosts):
                self._close(name)
            self._save()

    def _turns(self, contestants: list[str], repeat: int) -> None:
        for workload in self._document["workloads"]:
            for name in contestants:
                for variant in self._variants(name, workload, repeat):
                    if workload != "warm" or name == STOKER:
                        self._trial(name, workload, variant, repeat)
                    elif "cold" not in self._document["workloads"]:
                        self._trial(name, "cold", variant, repeat)

    def _variants(self, contestant: str, workload: str, repeat: int) -> list[str]:
        if not repeat or contestant == STOKER:
            return CONTESTANTS[contestant].variants(WORKLOADS[workload])
        if WORKLOADS[workload].steps:  # sleeps decide the figure
            return []
        row = Row(self._document, workload)
        slow = {
            each["variant"]
            for each in self._document["trials"]
            if (each["contestant"], each["workload"]) == (contestant, workload)
            and each["took"] > self._setting["seconds"] + SLOW_SECONDS
            and contestant not in (CEILING, row.best_peer)
        }
        cells = row.variants.get(contestant, [])
        contenders = [cell.variant for cell in cells if row.speed(cell) >= CONTENDER * row.speed(cells[0])]
        return [variant for variant in contenders if variant not in slow]

    def _trial(self, contestant: str, workload: str, variant: str, repeat: int) -> None:
        call = {"contestant": contestant, "workload": workload, "variant": variant}
        started = time.perf_counter()
        try:
            host = self._host(contestant)
            host.ask(None)
            started = time.perf_counter()
            outcome = {"values": host.ask(call | {key: self._setting[key] for key in ("seconds", "quick")})}
            summary = "; ".join(f"{name} {short(value)}" for name, value in outcome["values"].items())
        except TrialError as error:
            outcome, summary = {"error": str(error)}, f"FAILED: {error}\n{error.output}"
            self._close(contestant)
        took = round(time.perf_counter() - started, 1)
        self._document["trials"].append(call | outcome | {"took": took})
        self._save()
        print(f"{repeat + 1} {workload}, {contestant} ({variant}), {took} s: {summary}", file=sys.stderr)

    def _host(self, contestant: str) -> Host:
        if contestant not in self._hosts:
            wrapper = isolation.wrapper() if has_service(contestant) else ()
            self._hosts[contestant] = Host(contestant, self._folder, wrapper)
        return self._hosts[contestant]

    def _close(self, contestant: str) -> None:
        if host := self._hosts.pop(contestant, None):
            host.close()

    def _save(self) -> None:
        self._setting["took"] = round(time.perf_counter() - self._started)
        if self._record:
            partial = self._record.with_name(self._record.name + ".partial")
            partial.write_text(json.dumps(self._document, indent=1) + "\n")
            partial.replace(self._record)
