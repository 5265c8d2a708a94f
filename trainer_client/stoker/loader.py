"""The public Loader."""

import math
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

from stoker.cluster import Cluster
from stoker.reading import share_warning
from stoker.reading.options import checked
from stoker.reading.reader import Reader, Undo
from stoker_protocol import arguments

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh


class Loader:
    """Runs a source's callbacks on workers, and yields its batches in order.

    Construction takes a snapshot of the source, starts set-up in the background, and returns.
    docs/reference.md has the details of every argument.

    Args:
        source: An object with `__len__` and `__getitem__`, an iterable, a generator function, or a
            `Callback`, `Map`, `Streams`, `Factory`, `Cached` or `Pipeline`.
        batch_size: Samples a batch in this process. None yields the source's items as they are.
        shuffle: Permute an indexed source or a pipeline anew in each epoch.
        seed: Drives the shuffle, and every generator that a callback draws from.
        drop_last: Drop the last step unless it is full on every rank.
        sampler: An iterable of keys, which runs in the trainer.
        batch_sampler: An iterable of lists of keys.
        steps: Batches an epoch, or `math.inf`. The source repeats.
        shard: `(rank, world_size)`, "auto", or torch's ProcessGroup or one-dimensional DeviceMesh.
        even: Give all ranks as many batches, repeating a sample if it takes that.
        collate: "stack", "pad", "list", "concat", a `Stack`, a `Pad`, or a function of the list of samples.
        to: The kind of array in a batch: "numpy", "torch", "jax" or "cupy".
        device: Where those arrays lie: a device or, for JAX, a Sharding or a tree of them.
        cluster: A Cluster or an address; by default `STOKER_ADDRESS`, else workers on this machine.
        workers: Executors on this machine; by default, this rank's share of the cores, or none with a
            cluster. 0 without a cluster runs inline.
        start: How workers get the source: "fork", "spawn" or "auto".
        prefetch: Batches made ahead; automatic by default.
        memory: The limit on prefetched batches, in bytes.
        key: Your name for this exact source, under which loaders share its set-up.
        name: The label in logs and errors.
        env: Environment variables for the workers.
        worker_init: Called in each executor before its first sample.
        sample_timeout: Seconds that a sample may take before its executor is killed.
        on_error: For exceptions from the callback: "raise", "skip" or "replace".
        max_errors: Samples that one pass over the source may skip or replace.
        share: Compute each batch once for all loaders with the same job, seed and batch size.
        priority: Weighs its share of busy workers against other loaders', from 0.01 to 100.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int | None = 1,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        steps: int | float | None = None,
        shard: 'Sequence[int] | Literal["auto"] | ProcessGroup | DeviceMesh | None' = None,
        even: bool = True,
        collate: Literal["stack", "pad", "list", "concat"] | Callable[[Any], Any] = "stack",
        to: str = "numpy",
        device: Any = None,
        cluster: Cluster | str | None = None,
        workers: int | None = None,
        start: Literal["auto", "fork", "spawn"] = "auto",
        prefetch: int | None = None,
        memory: int | None = None,
        key: str | None = None,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        worker_init: Callable[[], object] | None = None,
        sample_timeout: float | None = None,
        on_error: Literal["raise", "skip", "replace"] = "raise",
        max_errors: int = 100,
        share: bool = False,
        priority: float = 1,
    ) -> None:
        given = {argument: value for argument, value in locals().items() if argument != "self"}
        self._reader = Reader(checked(types.SimpleNamespace(**given)))
        self._finalizer = weakref.finalize(self, self._reader.close)
        share_warning.join(self._reader)

    @property
    def epoch(self) -> int:
        """The epoch being iterated, or the one chosen by `set_epoch` or `load_state_dict`."""
        return self._reader.epoch

    def __iter__(self) -> Iterator[Any]:
        """Begins the next epoch if the last iterator yielded a batch, and ends that iterator."""
        self._reader.begin(iterator := _Iterator(self))
        share_warning.warn_if_alone(self._reader)
        return iterator

    def __len__(self) -> int:
        """Batches an epoch on this rank. Waits for set-up if only set-up can tell."""
        return self._reader.length()

    def __bool__(self) -> bool:
        """So that `if loader:` neither waits for a length nor fails for want of one."""
        return True

    def set_epoch(self, epoch: int) -> None:
        """Makes the next `iter()` start this epoch, or go on from a restored position in it."""
        self._reader.set_epoch(arguments.integer("epoch", epoch, 0))

    def start_async_prefetch(self) -> None:
        """Starts making batches, and returns at once. With a sampler, batches start at `iter()`."""
        self._reader.prefetch()

    def block_till_ready_async_prefetch(self, timeout: float | None = None) -> None:
        """Waits for set-up and the first batch, or for `prefetch` batches if you set that.

        Raises TimeoutError after `timeout` seconds; prefetch goes on.
        """
        seconds = math.inf if timeout is None else arguments.seconds("timeout", timeout, zero=True)
        self._reader.wait_for_prefetch(time.monotonic() + seconds)

    def state_dict(self) -> dict[str, Any]:
        """A small JSON-safe record of the batches that you have taken."""
        return self._reader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Makes the next `iter()` go on from `state`, and restores a sampler's `epoch`.

        A list of all ranks' states resumes streams too on another world size. Raises StateError for a state
        from another source.
        """
        self._reader.load_state_dict(state)

    def refresh(self) -> None:
        """Takes a new snapshot of the source and sets it up again. The position is kept."""
        self._reader.refresh()

    def stats(self) -> dict[str, Any]:
        """Counts, times and sizes; see docs/reference.md. It never waits, and any thread may call it."""
        return self._reader.stats()

    def close(self) -> None:
        """Stops the workers. Batches that you hold stay valid."""
        self._reader.close()
        self._finalizer.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        options = self._reader.options
        return f"<stoker.Loader {options.name!r}, batch_size={options.batch_size}, workers={options.workers}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stoker.Loader cannot be pickled or copied: save its state_dict() instead")


class _Iterator:
    """One epoch. It keeps its loader open."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._reader = loader, loader._reader

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        undo: list[Undo] = []
        try:
            return self._reader.next(self, undo)
        except BaseException:  # such as Ctrl-C, which can strike after a batch has been counted
            if undo:
                self._reader.take_back(undo[0])
            raise
