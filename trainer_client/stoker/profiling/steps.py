"""A pipeline's steps, as the log shows them. Their times are for one item of the whole pipeline."""

from collections import Counter, defaultdict

from stoker.profiling.figures import Step
from stoker.profiling.spans import Log, Span
from stoker_worker.profiling.events import Stepped, Work


class Steps:
    """`seconds` and `cpu` are what windows and grouped maps add to a sample's own call."""

    def __init__(self, log: Log) -> None:
        items: Counter[tuple[str, bool]] = Counter()
        spent: defaultdict[tuple[str, bool], defaultdict[str, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        for note in log.notes(Stepped):
            items[note.source, note.in_window] += note.items
            for label, seconds in note.seconds.items():
                spent[note.source, note.in_window][label] += seconds
        delivered = sum(count for (_, in_window), count in items.items() if not in_window)
        each: defaultdict[tuple[str, str], float] = defaultdict(float)
        in_windows = 0.0
        for (source, in_window), labels in spent.items():
            # Windows are made ahead, so they hold more items than have been delivered.
            weight = items[source, False] / max(1, delivered) / max(1, items[source, in_window])
            for label, seconds in labels.items():
                each[source, label] += weight * seconds
                in_windows += weight * seconds * in_window
        whole = sum(each.values()) or 1.0
        in_order = sorted(each, key=lambda key: (key[0], int(key[1].partition(" ")[0])))
        self.figures = [Step(*key, each[key], each[key] / whole) for key in in_order]
        windows, grouped = (
            [span for span in log.spans(work) if span.finished] for work in (Work.WINDOW, Work.GROUPED_MAPS)
        )
        self.spans = windows + grouped
        # The steps' own clocks ran on while they queued for a core.
        running = sum(span.seconds + span.queued for span in windows) or 1.0
        parts: list[tuple[list[Span], float]] = [
            (windows, in_windows / running),
            (grouped, 1 / max(1, delivered)),
        ]
        self.seconds = sum(span.seconds * factor for spans, factor in parts for span in spans)
        self.cpu = sum(span.cpu * factor for spans, factor in parts for span in spans)
