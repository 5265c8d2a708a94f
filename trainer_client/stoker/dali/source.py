"""The operator that users put in a pipeline, and the loader's state as that pipeline's user sees it."""

import weakref
from collections.abc import Sequence
from typing import Any, Literal

from stoker.dali.feeder import Feeder
from stoker.dali.outputs import Outputs
from stoker.extension import LoaderControl
from stoker.loader import Loader
from stoker_protocol import arguments
from stoker_protocol.arguments import show

try:
    from nvidia.dali import Pipeline, fn
    from nvidia.dali.pipeline import do_not_convert
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "stoker.dali needs NVIDIA DALI: pip install nvidia-dali-cuda120, or the build for your CUDA",
        name=error.name,
    ) from error

# DALI's arguments that a loader has taken over, and where each went.
_MOVED = {
    "batch": "a loader always gives batches. For a batch callback, use stoker.Callback(fn, batch=True)",
    "batch_info": "stoker.Callback(fn, batch=True) always passes a BatchInfo",
    "bytes_per_sample_hint": "the loader's ring grows by itself, up to Loader(memory=...)",
    "parallel": "the loader has its own workers. Set their number with Loader(workers=...)",
    "prefetch_queue_depth": "use Loader(prefetch=...), or leave it automatic",
    "repeat_last": "it is for inputs that feed_input fills",
    "source": "give the source to the loader",
}

_feeders: weakref.WeakKeyDictionary[Any, dict[Loader, Feeder]] = weakref.WeakKeyDictionary()


def external_source(
    loader: Loader,
    num_outputs: int | None = None,
    *,
    outputs: Sequence[str | int] | None = None,
    cycle: Literal["raise", "quiet", "no"] | bool | None = None,
    device: Literal["cpu", "gpu"] = "cpu",
    no_copy: bool | None = None,
    **options: Any,
) -> Any:
    """DALI's `fn.external_source`, fed by `loader`. docs/dali.md has the details.

    Args:
        loader: It stays yours to close. The pipeline iterates it from its first run.
        num_outputs: The number of leaves in a batch. Each is an output, in order. As in DALI, a list that
            your code returns as the batch holds the outputs if this is given, and else the samples.
        outputs: The keys, fields or positions to feed instead, such as `("image", "meta.label")`.
        cycle: At an epoch's end, "raise" (the default) raises StopIteration and goes on after
            `pipeline.reset()`, "quiet" goes on at once, and "no" ends for good. True is "quiet", and False
            "no". With "quiet", restoring only DALI's checkpoint makes the batches of all earlier epochs
            again. device: Where DALI puts the outputs. no_copy: Whether DALI reads a batch where it lies; by
            default it does on the CPU. options: DALI's own, such as `dtype`, `ndim`, `layout` and `name`.

    Returns:
        A DataNode or, with `num_outputs` or `outputs`, a list of them.
    """
    if not isinstance(loader, Loader):
        raise TypeError(
            f"loader must be a stoker.Loader, not {show(loader)}. For a DALI callback, pass "
            "stoker.Loader(stoker.Callback(fn), batch_size)"
        )
    if moved := [name for name in options if name in _MOVED]:
        raise TypeError(f"stoker.dali.external_source takes no {moved[0]}: {_MOVED[moved[0]]}")
    pipeline = Pipeline.current()
    if pipeline is None:
        raise RuntimeError("call stoker.dali.external_source in a @pipeline_def, or under `with pipeline:`")
    if (to := LoaderControl(loader).options.to) != "numpy":
        raise ValueError(
            f"the loader has to={to!r}, but DALI reads its batches on the host: leave out the loader's to "
            'and device. To have them on the GPU, pass device="gpu" here'
        )
    arguments.choice("device", device, ("cpu", "gpu"))
    wanted = Outputs(num_outputs, outputs, pipeline.max_batch_size)
    feeder = Feeder(loader, wanted, _cycle(cycle), pipeline._cpu_queue_size + pipeline._gpu_queue_size)
    # DALI's debug mode runs the definition for each batch, and keeps the first source.
    _feeders.setdefault(pipeline, {}).setdefault(loader, feeder)
    # DALI holds a reference to each array until it has read it, and that holds the batch's slot.
    no_copy = device == "cpu" if no_copy is None else arguments.flag("no_copy", no_copy)
    return fn.external_source(
        feeder, wanted.count, batch=True, batch_info=True, device=device, no_copy=no_copy, **options
    )


do_not_convert(external_source)  # or enable_conditionals=True would rewrite it


def state_dict(loader: Loader, pipeline: Any) -> dict[str, Any]:
    """`loader.state_dict()` without the batches that are still inside `pipeline`, for `load_state_dict`."""
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"pipeline must be a DALI Pipeline, not {show(pipeline)}")
    if not pipeline._py_graph_built:
        pipeline.build()  # a define_graph method has not run before this
    if (feeder := _feeders.get(pipeline, {}).get(loader)) is None:
        raise ValueError(f"{show(loader)} does not feed this pipeline through stoker.dali.external_source")
    return feeder.state_dict(queued=pipeline._batches_to_consume, stopped=pipeline._last_iter)


def _cycle(cycle: Any) -> str:
    if isinstance(cycle, bool):
        return "quiet" if cycle else "no"
    return "raise" if cycle is None else arguments.choice("cycle", cycle, ("raise", "quiet", "no"))
