"""In the trainer: how a delivery becomes the user's kind of batch, where `to` and `device` want it.

It may import `launch`, and the receiver's messages and gauges. A framework is imported only by the module
that serves it, and only once it has been asked for.
"""

import importlib
from typing import Any

from stoker.outputs.base import Output
from stoker_protocol import arguments
from stoker_protocol.errors import DeviceError

_INSTALL = {"torch": "torch", "jax": "jax", "cupy": "CuPy, which Stoker's cuda12 or cuda13 extra installs"}


def output_for(to: Any, device: Any) -> Output:
    """Checks both arguments. It starts neither CUDA nor a JAX backend, which would stand in a fork's way."""
    if arguments.choice("to", to, ("numpy", *_INSTALL)) == "numpy":
        if device is not None and str(device) != "cpu":
            raise ValueError(
                f'device={arguments.show(device)} conflicts with to="numpy", which stays on the host: '
                'pass to="torch", "jax" or "cupy"'
            )
        return Output()
    try:
        importlib.import_module(to)
    except ImportError as error:
        raise DeviceError(f'to="{to}" needs {_INSTALL[to]}, and importing that failed: {error}') from error
    output: Output = importlib.import_module(f"{__name__}.to_{to}").output_for(device)
    return output
