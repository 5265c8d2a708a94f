"""Fails unless the UCX that Stoker loads has its RDMA modules. It needs no device, and opens no port."""

import sys
from pathlib import Path

from stoker_protocol.net.ucx import library

MODULES = ("libuct_ib.so", "libuct_ib_mlx5.so", "libuct_rdmacm.so", "libibverbs.so")

context = library.Context(lambda action: action())
loaded = Path("/proc/self/maps").read_text()
if missing := [name for name in MODULES if name not in loaded]:
    sys.exit(f"UCX did not load {', '.join(missing)}: see docs/transports.md")
print("UCX has its RDMA modules, and", "a device" if context.has_rdma else "no device", "for them.")
