"""The samples, as the log shows them: what is usual, and what stands out."""

import statistics

import numpy as np

from stoker.profiling import functions
from stoker.profiling.figures import Samples, Slow
from stoker.profiling.spans import Log, Process, Span
from stoker.profiling.steps import Steps
from stoker_worker.profiling.events import Unpacked, Work

_ROWS = 5
# A call stands out if it is slower than the median by all of these.
_OUTLIER_SECONDS = 0.1
_OUTLIER_SAMPLES = 9
_OUTLIER_CALLS = 1


class Calls:
    """The first `limit` samples of the pass. Prefetch may have made more."""

    def __init__(self, log: Log, limit: int, *, streamed: bool) -> None:
        self.made: list[Span] = []
        self.unfinished: list[Span] = []
        self.count = 0
        for span in log.calls(Work.SAMPLE):
            if self.count < limit and (span.count or not span.finished):
                (self.made if span.finished else self.unfinished).append(span)
                self.count += span.count
        self._streamed = streamed
        self.steps = Steps(log)
        self.collates = [span for span in log.calls(Work.COLLATE) if span.count]
        self.median = statistics.median([span.seconds / span.count for span in self.made] or [0.0])
        odd = {span for span in self.made + self.unfinished if self._stands_out(span)}
        firsts = self._firsts()
        # What most executors do once is set-up that was put off, and no fault of that sample.
        lazy = sum(span in odd for span in firsts) * 2 > len(firsts)
        self.warm_ups = [span for span in firsts if lazy and span in odd]
        self.outliers = sorted(odd.difference(self.warm_ups), key=lambda span: -span.seconds)
        self.usual = [span for span in self.made if span not in odd]
        self.steady = [span for span in self.made if span not in self.warm_ups]
        # Seconds a sample, beside the callback's: for a collate function, and for seeding and copying.
        self.collating = statistics.fmean([span.seconds / span.count for span in self.collates] or [0.0])
        self.overhead = statistics.median(
            [
                task.own_seconds / rows
                for task in log.spans(Work.TASK)
                if task.finished and (rows := sum(child.count for child in task.children))
            ]
            or [0.0]
        )
        self.unpacking = statistics.median_low(
            [note.seconds for note in log.notes(Unpacked)] or [0.0]
        )  # a batch

    def excess(self, span: Span) -> float:
        return span.seconds - self.median * max(1, span.count)

    def figures(self) -> Samples | None:
        made, count = self.made, self.count
        if not made:
            return None
        each = np.repeat([span.seconds / span.count for span in made], [span.count for span in made])
        p50, p90, p99, most = np.percentile(each, [50, 90, 99, 100], method="inverted_cdf").tolist()
        seconds, cpu = sum(span.seconds for span in made), sum(span.cpu for span in made)
        stuck = [span for span in self.unfinished if span in self.outliers]
        return Samples(
            count=count,
            mean_seconds=seconds / count,
            p50_seconds=p50,
            p90_seconds=p90,
            p99_seconds=p99,
            max_seconds=most,
            cpu_seconds=cpu / count,
            waiting_seconds=max(0.0, seconds - cpu) / count,
            queued_seconds=sum(span.queued for span in made) / count,
            collate_seconds=self.collating,
            copy_seconds=self.overhead,
            mean_bytes=sum(span.size for span in made) / count,
            max_bytes=max(span.size // span.count for span in made),
            slowest=list(map(self.slow, sorted(made + stuck, key=lambda span: -span.seconds)[:_ROWS])),
            functions=functions.slowest(functions.stacks_of([*made, *self.collates, *self.steps.spans])),
        )

    def slow(self, span: Span) -> Slow:
        stream, function = span.stream if self._streamed else None, functions.culprit(span.stacks)
        return Slow(span.name, stream, span.seconds, span.cpu, span.size, function, span.finished)

    def _stands_out(self, span: Span) -> bool:
        usual = self.median * max(_OUTLIER_SAMPLES, _OUTLIER_CALLS * span.count)
        return len(self.made) > 2 and self.excess(span) > max(_OUTLIER_SECONDS, usual)

    def _firsts(self) -> list[Span]:
        firsts: dict[Process | int, Span] = {}
        for span in sorted(self.made, key=lambda span: span.start):
            firsts.setdefault(span.process if span.stream is None else span.stream, span)
        return list(firsts.values())
