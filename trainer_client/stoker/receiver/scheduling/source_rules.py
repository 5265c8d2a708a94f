"""Which arguments go with which kind of source. Checked at construction, or after set-up for a Factory."""

from stoker.receiver.messages import Settings
from stoker_protocol.messages.tasks import Kind, SourceInfo


def objection(settings: Settings, info: SourceInfo) -> str | None:
    recipe, kind = settings.recipe, info.kind
    if kind is not Kind.INDEXED:
        if recipe.shuffle and kind is not Kind.PIPELINE:
            instead = ". In place of a Map, use stoker.Pipeline(keys).map(fn)" if kind is Kind.MAP else ""
            return f"shuffle=True needs an indexed source, with __len__ and __getitem__{instead}"
        if settings.sampled:
            return "a sampler or batch_sampler needs an indexed source, with __getitem__"
    if settings.unsharded_ranks > 1 and not settings.sampled and kind is not Kind.CALLBACK:
        return (
            f"shard is missing in a run of {settings.unsharded_ranks} ranks, so each would get the same "
            'samples. Pass shard="auto", or shard=(0, 1) if the source shards itself or every rank needs all'
        )
    if info.pipeline and info.pipeline.schedule and not settings.has_steps:
        return "a mix never ends, so the loader needs steps: a number of batches for each epoch, or math.inf"
    if info.bucketed and recipe.batch_size is not None:
        return "bucket makes whole batches, so the loader needs batch_size=None"
    if kind is Kind.STREAMS:
        if settings.share:
            return "share=True does not apply to a stream, which each loader reads for itself: use stoker.Map"
        if recipe.on_error != "raise":
            return (
                "on_error does not apply to a stream, which cannot go on after an exception: use stoker.Map"
            )
        if (settings.even or settings.has_steps) and (text := too_few_streams(settings.world, info)):
            return text
        if settings.world > 1 and settings.even and not settings.has_steps:
            return "streams differ in length, so with several ranks they need steps, or even=False"
    return None


def too_few_streams(world: int, info: SourceInfo) -> str | None:
    if info.kind is not Kind.STREAMS or info.streams >= world:
        return None
    return (
        f"shard leaves a rank without a stream, as there are {info.streams} for {world} ranks. Use "
        "stoker.Streams with a larger count, or shard=(0, 1) and steps if the source shards itself"
    )


def missing_length(settings: Settings, info: SourceInfo) -> str | None:
    if info.kind is Kind.INDEXED and info.length is None and not settings.sampled:
        return "source has __getitem__ but no __len__: add that, or pass a sampler"
    return None


def late_objection(settings: Settings, info: SourceInfo) -> str | None:
    """Once set-up has ended."""
    if settings.length is not None and info.length is not None and settings.length != info.length:
        return (
            f"its length is {info.length} on the worker, but {settings.length} in the trainer. "
            "Is the Factory's length wrong, or is its key in use for another source?"
        )
    return missing_length(settings, info) or objection(settings, info)
