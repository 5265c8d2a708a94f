"""Puts what the workers report into words, and into the errors that users catch."""

from typing import Any

from stoker.receiver.messages import Waiting
from stoker_protocol.arguments import show
from stoker_protocol.determinism.sample_keys import keys_of
from stoker_protocol.errors import AuthError, ClusterError, SampleError, SourceError, StokerError
from stoker_protocol.faults import cause_of
from stoker_protocol.files.description import shown
from stoker_protocol.messages.orders import Order, Read, Recipe
from stoker_protocol.messages.tasks import COLLATING, REOPENING, Broken, Fault, SourceInfo
from stoker_protocol.messages.windows import Chore
from stoker_protocol.packing import unpack


def error_of(name: str, broken: Broken, original: BaseException | None) -> StokerError:
    fault = broken.fault
    if broken.blame != "source":
        return (AuthError if broken.blame == "auth" else ClusterError)(fault.summary)
    error = SourceError(
        _with_traceback(f"the source of loader {show(name)} {fault.summary}", fault), fault.traceback
    )
    error.__cause__ = original or cause_of(fault)
    return error


def index_of(fault: Fault, order: Order | None, recipe: Recipe, info: SourceInfo) -> Any:
    if fault.index is not None:
        return unpack(fault.index)
    return None if order is None else keys_of(order, recipe, info, fault.row, fault.row + 1)[0]


def sample_error(
    name: str, fault: Fault, index: Any, order: Order | None, original: BaseException | None
) -> SampleError:
    text = f"{fault.origin or _sample(index, order)} of loader {show(name)} {fault.summary}"
    error = SampleError(_with_traceback(text, fault), index, fault.traceback)
    error.__cause__ = original or cause_of(fault)
    return error


def reason_for_wait(answer: Waiting | None, recipe: Recipe, info: SourceInfo | None, set_up_step: str) -> str:
    if answer is None:
        return "its receiver process, which does not answer. Is it stopped, or is the machine swapping?"
    if answer.outage:
        return f"a worker: {answer.where}"
    if info is None:
        now = f" ({set_up_step}; `stoker profile` shows where its time goes)" if set_up_step else ""
        return f"set-up: the source's imports, pickling or Factory, or worker_init{now}"
    order, where = answer.order, answer.where and f" on {answer.where}"
    if order is None:
        return "an executor: they are starting, or busy with other loaders' samples"
    if isinstance(order, Chore):
        file = order.window and order.window.block.file.path
        doing = (
            "the listing of its files"
            if not order.window
            else f"a window of {show(shown(file))}"
            if file
            else "a window"
        )
        stuck = f", where one call has been running for {answer.seconds:.0f} s" * (answer.seconds >= 1)
        return f"{doing}{where}{stuck}. `stoker profile` shows each step's time"
    sample = _sample(index_of(Fault("", row=max(answer.row, 0)), order, recipe, info), order)
    if answer.row == COLLATING:
        sample = f"the collate of the batch that starts at {sample}"
    elif answer.row == REOPENING:
        return f"{sample}, before which set_epoch or a stream's replay is running"
    elif answer.row < 0:
        sample = f"the batch that starts at {sample}"
    return f"{sample}, which has been running for {answer.seconds:.0f} s{where}. sample_timeout would end it"


def _sample(index: Any, order: Order | None) -> str:
    return f"sample {show(index)}" + (f" in stream {order.stream}" if isinstance(order, Read) else "")


def _with_traceback(text: str, fault: Fault) -> str:
    return f"{text}\n\nOn the worker:\n{fault.traceback.rstrip()}" if fault.traceback else text
