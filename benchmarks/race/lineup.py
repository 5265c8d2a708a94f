"""Who runs in the heat and in each round, and in what order. No I/O."""

from typing import NamedTuple

from benchmarks.race.contestants import CEILING, STOKER
from benchmarks.race.fields import contestants_of
from benchmarks.race.results import HEAT, Document, Entry, ranked
from benchmarks.race.workloads import CUT_OFF, FIRST_BATCH, WORKLOADS

SLOW_ROUNDS = 3  # where sleeps take most of a trial, it is long and varies little


class Turn(NamedTuple):
    workload: str
    contestant: str
    variant: str
    whole: bool = True  # or else it ends with the first batch


def groups(document: Document) -> dict[str, list[str]]:
    """Each workload that the peers run, with those of Stoker's that are compared with it."""
    found: dict[str, list[str]] = {}
    for name, about in document["workloads"].items():
        found.setdefault(about["peers_from"] or name, []).append(name)
    return found


def entrants(document: Document, workload: str, *, only: str | None = None) -> list[Turn]:
    """Every variant of the peers, or of `only`."""
    return [
        Turn(workload, name, variant)
        for name, about in document["contestants"].items()
        if "skipped" not in about and (name == only if only else name not in (STOKER, CEILING))
        for variant in contestants_of(workload)[name].variants(WORKLOADS[workload])
    ]


def heat(document: Document, workload: str) -> list[Turn]:
    peers = entrants(document, workload)
    ceiling = entrants(document, workload, only=CEILING) if WORKLOADS[workload].slow else []
    return [*(peers if len(peers) > 1 else []), *ceiling]


def finalists(document: Document, name: str) -> list[Turn]:
    """The closest peers in the heat, and the one on processes that gave its first batch soonest."""
    workload, peers = WORKLOADS[name], entrants(document, name)
    if len(peers) <= 1:
        return peers
    entries = [
        Entry(each["contestant"], each["variant"], each["values"])
        for each in document["trials"]
        if (each["workload"], each["round"]) == (name, HEAT)
        and each["contestant"] != CEILING
        and "values" in each
        and CUT_OFF not in each["values"]
    ]
    count = max(1, document["setting"]["finalists"] - workload.slow)
    soonest = ranked([entry for entry in entries if not entry.threads], FIRST_BATCH)
    if workload.loaders:
        on_threads = ranked([entry for entry in entries if entry.threads], FIRST_BATCH)
        chosen = soonest[:count] + on_threads[: count - 1]
    else:
        chosen = ranked(entries, workload.headline)[:count]
    return [
        *(Turn(name, entry.contestant, entry.variant) for entry in chosen),
        *(Turn(name, entry.contestant, entry.variant, False) for entry in soonest[:1] if entry not in chosen),
    ]


def paired(document: Document, workload: str, number: int) -> list[Turn]:
    """Stoker runs next to the two closest peers, and every other round is reversed, to cancel drift."""
    slow = WORKLOADS[workload].slow
    if slow and number > SLOW_ROUNDS:
        return []
    peers = finalists(document, workload)
    ours = [turn for name in groups(document)[workload] for turn in entrants(document, name, only=STOKER)]
    ceiling = [] if slow else entrants(document, workload, only=CEILING)
    failed = {
        (each["workload"], each["contestant"], each["variant"])
        for each in document["trials"]
        if "error" in each
    }
    turns = [turn for turn in (*peers[:1], *ours, *peers[1:], *ceiling) if turn[:3] not in failed]
    return turns if number % 2 else turns[::-1]
