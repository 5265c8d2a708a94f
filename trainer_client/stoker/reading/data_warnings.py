"""Warnings for what runs, but is likely to lose or repeat data. `source_rules.py` has the errors."""

from collections.abc import Iterator
from typing import Any

from stoker.reading import ranks
from stoker.reading.options import Options
from stoker.receiver.scheduling import source_rules
from stoker_protocol.inspection import epoch_owners
from stoker_protocol.messages.tasks import Kind, SourceInfo
from stoker_protocol.steps.description import plan_of


def on_source(options: Options, info: SourceInfo) -> Iterator[str]:
    if options.unsharded.warning and not options.sampled and info.kind is not Kind.CALLBACK:
        yield options.unsharded.warning
    unsharded = options.shard is None and not options.sampled and info.kind is not Kind.CALLBACK
    if (options.follows_launcher or unsharded) and (doubt := ranks.doubt()):
        yield doubt
    if text := source_rules.too_few_streams(options.world, info):
        yield text


LIVE_STREAMS = (
    "its streams hold state that the trainer shares, and with `steps` they are read ahead across the end "
    "of an epoch. So the first samples of an epoch may not see what the trainer writes there between epochs"
)


JUMP_IN_PIPELINE = (
    "set_epoch cannot jump to a batch of this pipeline, so its sources start a new pass, and a schedule of "
    "weights starts again. To go on where a run stood, use load_state_dict"
)


def on_skipped_record(options: Options) -> str | None:
    if options.world == 1 or options.cluster:
        return None
    return (
        "each rank makes every window for itself, and this one has skipped a record there. Unless that fails "
        "on all ranks, some items of its round come twice and others never. Retry passing errors in your "
        "function"
    )


def on_empty_epoch(options: Options, info: SourceInfo) -> str | None:
    """None where that follows from the loader's arguments."""
    if source_rules.too_few_streams(options.world, info) or options.sampled:
        return None
    if info.length and options.drop_last:
        return f"an epoch has no batch, since drop_last drops all {info.length} samples"
    if info.length:
        return None
    if info.pipeline:
        return "an epoch has no batch. Are its files empty, or do its steps or drop_last leave nothing?"
    if not options.cluster:
        return "an epoch has no batch. Is the source empty?"
    return (
        "an epoch has no batch. If the source is empty on the workers, they may lack its data: mount that at "
        "the same path, and give the path as an absolute one, since they have another working directory"
    )


def on_skipped_batch(options: Options) -> str | None:
    in_step = (options.world > 1 and options.even) or options.unsharded.world > 1
    if not in_step or options.steps is not None:
        return None
    return (
        'on_error="skip" has dropped a whole batch, so this rank has fewer batches than the other ranks, and '
        'their next collective call may hang. on_error="replace" keeps ranks in step'
    )


class OwnEpoch:
    """Notices that the user has called the source's `set_epoch`, which executors call again with the pass."""

    def __init__(self, options: Options) -> None:
        roots = options.job().roots()
        self._owners = [] if options.job().caching else epoch_owners.among(roots.values())
        self._inline = options.inline
        self._seen: list[Any] = []
        self._assigned = self._assigned_numbers()
        self._lap = 0  # the last that was begun, which an inline loader has told the very same object

    def overridden_by(self, lap: int) -> str | None:
        seen = [number for owner in self._owners for number in epoch_owners.numbers_in(owner)]
        chosen = [number for number in seen if number > 0 and number not in (lap, self._lap, *self._seen)]
        assigned = self._assigned_numbers()
        changed = [number for name, number in assigned.items() if number != self._assigned.get(name)]
        self._seen, self._lap, self._assigned = seen, lap, assigned
        if not chosen and (not changed or lap in changed):
            return None
        return (
            "the source's own set_epoch was called in the trainer, which does not count: the loader calls it "
            "again in each executor, with its own epoch. Call loader.set_epoch(n) instead"
        )

    def _assigned_numbers(self) -> dict[tuple[int, str], Any]:
        """What `set_epoch` keeps under other names. Inline, the loader's own calls change those."""
        return {
            (id(owner), name): value
            for owner in ([] if self._inline else self._owners)
            for name, value in epoch_owners.assigned_in(owner).items()
            if type(value) in (int, float)
        }


def cure_for_lone_ranks(options: Options) -> str | None:
    """For a trainer that waits for its workers."""
    plan = plan_of(options.source)
    if not plan or plan.indexed or options.world == 1 or options.cluster:
        return None
    return (
        f"each of its {options.world} ranks reads and makes every window for itself. With "
        'cluster="node", or a pool, they share that work'
    )
