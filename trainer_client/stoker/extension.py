"""What the torch and DALI adapters and the profiler may use of a Loader's workings. It is not public.

They build ordinary loaders, and import nothing from `reading`, `launch`, `reporting`, `outputs` or
`receiver`. There are three kinds of thing here:

- `LoaderControl` steers and reads one Loader beyond its public methods.
- Hooks change how a loader treats an argument that is an instance of them: `Adapter` or `AdaptedStreams` as
  the source, `AdaptedSampler` as the sampler, `LikeStack` as the collate, and `Verbatim` as a collate's
  result. Each class says what it changes. The profiler's half in the worker, which cannot import this
  package, has one more: `adapting.WithRunner`.
- The rest lets an adapter check its own arguments and states as a Loader does, and reach a cluster.
"""

import math
from typing import Any

from stoker.cluster import Cluster, options_of
from stoker.launch.cluster_options import ClusterOptions
from stoker.launch.receiver_handle import ReceiverHold
from stoker.launch.start_method import fork_is_safe, global_method
from stoker.loader import Loader
from stoker.outputs import output_for
from stoker.reading.key_supplier import digest_with
from stoker.reading.options import Options
from stoker.reading.progress import Place
from stoker.reading.skipping import skip
from stoker.reading.state import check_version
from stoker_protocol.adapting import AdaptedSampler, Adapter, LikeStack, Verbatim, this_executor
from stoker_protocol.messages.orders import Order
from stoker_protocol.messages.tasks import SourceInfo
from stoker_protocol.sources import AdaptedStreams

__all__ = ["LoaderControl", "this_executor"]
__all__ += ["AdaptedSampler", "AdaptedStreams", "Adapter", "LikeStack", "Verbatim"]
__all__ += ["check_version", "digest_with", "fork_is_safe", "global_method", "output_for", "skip"]
__all__ += ["ClusterOptions", "ReceiverHold", "options_of", "wait_for_worker"]


class LoaderControl:
    """It does not keep the loader from being collected, and so closed."""

    def __init__(self, loader: Loader) -> None:
        self._reader = loader._reader

    @property
    def options(self) -> Options:
        """The loader's arguments, as checked."""
        return self._reader.options

    @property
    def closed(self) -> bool:
        return self._reader.closed

    @property
    def place(self) -> Place:
        """Just behind the last batch that was taken."""
        return self._reader.place

    @property
    def last_order(self) -> Order:
        """What that batch was made of."""
        return self._reader.last_order  # type: ignore[no-any-return]

    def source_info(self, deadline: float = math.inf) -> SourceInfo:
        """Waits for set-up. Deadlines are on `time.monotonic`, and passing this one is a TimeoutError."""
        return self._reader.source_info(deadline)

    def start_at(self, lap: int, batches: int = 0) -> None:
        """Makes the next `iter()` start in that pass, behind so many batches, as a loaded state would."""
        self._reader.start_at(lap, batches)

    def wait_for_next(self, deadline: float) -> bool:
        """Whether `next()` has no more to wait for."""
        return self._reader.wait_for_next(deadline)

    def drop_next(self, deadline: float) -> int:
        """In place of iterating: drops a batch unopened, and returns its size. Or raises a TimeoutError."""
        return self._reader.drop_next(deadline)

    def state_before_last(self) -> dict[str, Any]:
        """As `state_dict` was ahead of the last batch, for a caller that has read that one early."""
        return self._reader.state_dict(before_last=True)

    def stats(self) -> dict[str, Any]:
        return self._reader.stats()

    def continue_stats(self, earlier: "LoaderControl") -> None:
        """For a loader that has given no batch yet, and stands in for an earlier one."""
        self._reader.counters.go_on_from(earlier._reader.counters)


def wait_for_worker(cluster: Cluster) -> None:
    """As `connect` does. `Cluster(options)` returns at once."""
    cluster._request("connect")
