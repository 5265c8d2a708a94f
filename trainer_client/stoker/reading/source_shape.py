"""What the trainer knows of a source's kind and length, before set-up has ended and after."""

from collections.abc import Callable

from stoker.launch.start_method import Start
from stoker.reading.key_supplier import BucketingKeySupplier, KeySupplier
from stoker.reading.options import Options
from stoker.reading.state import Origin
from stoker.receiver.messages import Cursor
from stoker.receiver.scheduling import plans, rank_split, source_rules
from stoker_protocol import sources
from stoker_protocol.messages.tasks import Kind, SourceInfo


class SourceShape:
    """Raises if the arguments do not fit the source, as far as that shows without setting it up."""

    def __init__(self, options: Options, start: Start) -> None:
        self._options = options
        source = options.source
        self.guess: SourceInfo | None = None
        self.certain = not sources.needs_set_up(source)
        if isinstance(source, sources.Factory):
            self.settings = options.settings(source.length, start)
        else:
            self.guess = sources.describe(source, measure=self.certain)
            self.settings = options.settings(self.guess.length, start)
            if self.certain and (missing := source_rules.missing_length(self.settings, self.guess)):
                raise TypeError(missing)
            if objection := source_rules.objection(self.settings, self.guess):
                raise ValueError(objection)
        supplier = BucketingKeySupplier if self.settings.cached and options.cluster else KeySupplier
        self.supplier = supplier(options, self.settings) if self.settings.supplied else None

    def batches(self, ask: Callable[[], SourceInfo]) -> tuple[int, int] | None:
        """This rank's batches in a lap, and the positions that each moves the cursor by; None if unknown.

        `ask` waits for set-up, and is called only if nothing else can tell.
        """
        settings, length = self.settings, self.settings.length
        if self.supplier:
            length, size = self.supplier.length(), self.supplier.size
        else:
            info = self.guess
            if length is None and not self.certain:
                info = ask()
                length = info.length
            size, settings = plans.division(settings, info or SourceInfo(Kind.INDEXED, ""))
        return None if length is None else (rank_split.count(length, size, settings), settings.world * size)

    def is_countable(self, ask: Callable[[], SourceInfo]) -> bool:
        """Whether it is a pipeline that has an item for each record of its files."""
        shape = (self.guess or ask()).pipeline
        return bool(shape and not shape.schedule and not shape.sources[0].has_window_steps)

    def batches_of(self, length: int) -> int:
        return rank_split.count(length, self.settings.recipe.batch_size or 1, self.settings)

    def samples(self) -> int | None:
        """In a lap, for all ranks, if that is known before set-up."""
        return self.supplier.length() if self.supplier else self.settings.length

    def cursor_at(self, batch: int, ask: Callable[[], SourceInfo]) -> Cursor | None:
        """Where the nth batch of all laps starts, if that can be told."""
        if not batch:
            return Cursor()
        count, stride = self.batches(ask) or (0, 0)
        if not count or (not self.certain and ask().kind in (Kind.STREAMS, Kind.PIPELINE)):
            return None
        lap, step = divmod(batch, count)
        return Cursor(lap, step * stride)

    def origin(self, info: SourceInfo | None) -> Origin:
        """`info` is what set-up has reported, if it has."""
        options, settings = self._options, self.settings
        info = info or self.guess
        length = info.length if info else settings.length
        if self.supplier and not options.sampled:
            length = self.supplier.length()
        return Origin(
            kind=info.kind.value if info else None,
            name=info.name if info else None,
            length=length,
            streams=info.streams if info else None,
            key=options.key,
            seed=options.seed,
            shuffle=options.shuffle,
            order="sampler"
            if options.sampler is not None
            else "batch_sampler"
            if options.sampled
            else "source",
            shard=[settings.rank, settings.world] if info and info.kind is Kind.STREAMS else None,
        )
