"""Adds to a fault which worker it came from, and what tends to cause it there."""

from msgspec.structs import replace

from stoker_protocol.messages import mismatch
from stoker_protocol.messages.tasks import Fault

_ADVICE = {
    "ModuleNotFoundError": "Install it on the worker or, if it is your own, name it in connect(ship=...)",
    "FileNotFoundError": (
        "Data files are not shipped: mount them on the worker at the same path, and give that path as an "
        "absolute one"
    ),
}
_OF_AN_OLDER_WORKER = ("on <module 'stoker_protocol.", "No module named 'stoker_protocol.")


def blamed(fault: Fault, worker: object) -> Fault:
    advice = "".join(f". {text}" for error, text in _ADVICE.items() if error in fault.summary)
    if any(words in fault.summary for words in _OF_AN_OLDER_WORKER):
        advice = f". The worker runs an older Stoker: {mismatch.ADVICE}"
    return replace(fault, summary=f"{fault.summary} (on {worker}){advice}")
