"""Runs the trials, and saves the record after each.

The heats come first. Then each round visits every workload, so that a run that is short of time loses rounds
and no workload.
"""

import contextlib
import importlib.metadata
import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.race import isolation, lineup
from benchmarks.race.contestants import CONTESTANTS, STOKER
from benchmarks.race.fields import PIPELINES, contestants_of, field_of
from benchmarks.race.host import Host
from benchmarks.race.results import HEAT, Document
from benchmarks.race.table import short
from benchmarks.race.workloads import WORKLOADS
from benchmarks.runner import TrialError, UnavailableError

LEAST_ROUNDS = 3  # whatever the time, since fewer give an interval too wide to use
DESCRIBED = "title", "headline", "unit", "limit", "target", "peers_from", "batch_size", "workers", "depth"


def describe(workloads: list[str], contestants: list[str], **setting: Any) -> Document:
    """The record of a run that has not begun. Its workloads are all of one field."""
    modules = contestants_of(workloads[0])
    document = {
        "setting": machine.describe() | setting | {"took": 0, "finished": False},
        "workloads": {
            name: {key: getattr(WORKLOADS[name], key) for key in DESCRIBED}
            | {"notes": notes(name, contestants)}
            for name in workloads
        },
        "contestants": {},
        "trials": [],
    }
    for name in contestants:
        module = modules[name]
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


def notes(workload: str, contestants: list[str]) -> list[str]:
    return [
        f"{module.TITLE} {note}."
        for name, module in contestants_of(workload).items()
        if name in contestants and hasattr(module, "notes")
        for note in module.notes(WORKLOADS[workload])
    ]


def has_service(contestant: str) -> bool:
    return hasattr(CONTESTANTS.get(contestant), "start")


class Race:
    def __init__(self, document: Document, folder: Path, record: Path | None) -> None:
        self._document, self._folder, self._record = document, folder, record
        self._setting = document["setting"]
        self._field = field_of(next(iter(document["workloads"])))
        self._hosts: dict[str, Host] = {}
        self._started = time.perf_counter()

    def run(self) -> None:
        workloads = lineup.groups(self._document)
        names = [
            name
            for name in self._document["contestants"]
            if any(lineup.entrants(self._document, each, only=name) for each in workloads)
        ]
        try:
            for name in names:
                self._host(name)
            for name in names:  # no trial runs beside an import
                with contextlib.suppress(TrialError):  # its trials will report it
                    self._host(name).ask(None)
            if self._field == PIPELINES:
                self._prepare()
            for workload in workloads:
                for turn in lineup.heat(self._document, workload):
                    self._trial(turn, HEAT)
            for number in range(1, self._setting["repeats"] + 1):
                turns = [turn for each in workloads for turn in lineup.paired(self._document, each, number)]
                if number > LEAST_ROUNDS and not self._has_time_for(turns):
                    break
                for turn in turns:
                    self._trial(turn, number)
            self._setting["finished"] = True
        finally:
            for name in list(self._hosts):
                self._close(name)
            self._save()

    def _prepare(self) -> None:
        """In processes of their own, so that no trial has what that leaves. A trial reports any failure."""
        print("Making the files and the states that are not cached.", file=sys.stderr)
        for workload, name in itertools.product(self._document["workloads"], list(self._hosts)):
            for turn in lineup.entrants(self._document, workload, only=name):
                try:
                    self._host(name).ask(turn._asdict() | {"quick": self._setting["quick"], "prepare": True})
                except TrialError:
                    self._close(name)

    def _has_time_for(self, turns: list[lineup.Turn]) -> bool:
        """If each takes as long as it last did."""
        took = {
            (each["workload"], each["contestant"], each["variant"]): each["took"]
            for each in self._document["trials"]
        }
        end = time.perf_counter() - self._started + sum(took[turn[:3]] for turn in turns)
        return self._setting["minutes"] is None or end <= 60 * self._setting["minutes"]

    def _trial(self, turn: lineup.Turn, number: int) -> None:
        workload, contestant, variant, whole = turn
        call = {"contestant": contestant, "workload": workload, "variant": variant, "round": number}
        clock = {"seconds": self._setting["seconds"] if whole else 0, "quick": self._setting["quick"]}
        started = time.perf_counter()
        try:
            host = self._host(contestant)
            host.ask(None)
            started = time.perf_counter()
            outcome = {"values": host.ask(call | clock)}
            summary = "; ".join(f"{name} {short(value)}" for name, value in outcome["values"].items())
        except TrialError as error:
            outcome, summary = {"error": str(error)}, f"FAILED: {error}\n{error.output}"
            self._close(contestant)
        took = round(time.perf_counter() - started, 2)
        self._document["trials"].append(call | outcome | {"took": took})
        self._save()
        print(
            f"{number or 'heat'} {workload}, {contestant} ({variant}), {took} s: {summary}", file=sys.stderr
        )

    def _host(self, contestant: str) -> Host:
        if contestant not in self._hosts:
            wrapper = isolation.wrapper() if has_service(contestant) else ()
            self._hosts[contestant] = Host(contestant, self._folder, wrapper, self._field)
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
