"""On a real GPU. Each case is a process of its own, so that it decides when CUDA starts."""

import importlib.util
import subprocess
import sys
import textwrap

import pytest
import torch

PRELUDE = """
import sys
import numpy as np
import stoker

class Images:
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return np.full((3, 224, 224), index % 251, np.uint8), index, f"n{index}"

def expected(number):
    return [index % 251 for index in range(8 * number, 8 * number + 8)]

def check(results):
    assert [[part.tolist() for part in parts] for parts in results] == [3 * [expected(n)] for n in range(50)]
"""


@pytest.fixture
def on_gpu(monkeypatch):
    def run(code, *needs):
        missing = [f"{name} is not installed" for name in needs if not importlib.util.find_spec(name)]
        if reasons := ["there is no GPU"] * (not torch.cuda.device_count()) + missing:
            monkeypatch.delenv("STOKER_TESTS_MUST_RUN", raising=False)  # CI never has one
            pytest.skip(reasons[0])
        result = subprocess.run(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(code)], capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr

    return run


@pytest.mark.parametrize("with_cupy", [False, True])
@pytest.mark.parametrize("cuda_first", [False, True])
def test_torch_under_a_slow_kernel(on_gpu, with_cupy, cuda_first):
    on_gpu(
        f"""
        import torch
        if not {with_cupy}:
            sys.modules["cupy"] = None
        if {cuda_first}:
            torch.ones(1, device="cuda")
        loader = stoker.Loader(Images(), 8, to="torch", device="cuda", workers=4, prefetch=4)
        assert torch.cuda.is_initialized() == {cuda_first}
        loader.block_till_ready_async_prefetch()
        results = []
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.set_sync_debug_mode("error")
            for images, labels, names in loader:
                torch.cuda._sleep(20_000_000)
                results.append((images.amin((1, 2, 3)), images.amax((1, 2, 3)), labels % 251))
                assert images.is_cuda and type(names[0]) is str
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        check(results)
        """,
        *["cupy"] * with_cupy,
    )


def test_cupy_under_a_slow_kernel(on_gpu):
    on_gpu(
        """
        import cupy
        spin = cupy.RawKernel(
            'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 20000000;); }',
            "spin",
        )
        results = []
        with stoker.Loader(Images(), 8, to="cupy", workers=4, prefetch=4) as loader, cupy.cuda.Stream():
            for images, labels, _ in loader:
                spin((1,), (1,), ())
                results.append((images.min((1, 2, 3)), images.max((1, 2, 3)), labels % 251))
        cupy.cuda.Device().synchronize()
        check(results)
        """,
        "cupy",
    )


def test_jax_batches_that_are_kept(on_gpu):
    plugin = next(
        (name for name in ("jax_cuda12_plugin",) if importlib.util.find_spec(name)), "jax_cuda13_plugin"
    )
    on_gpu(
        """
        with stoker.Loader(Images(), 8, to="jax", device="cuda", workers=4, prefetch=4) as loader:
            assert loader.stats()["start"] == "fork"
            kept = list(loader)
        assert {device.platform for device in kept[0][0].devices()} == {"gpu"}
        check([(images.min((1, 2, 3)), images.max((1, 2, 3)), labels % 251) for images, labels, _ in kept])
        """,
        plugin,
    )


def test_sizes_that_make_the_ring_give_pages_back(on_gpu):
    on_gpu("""
        source = stoker.Callback(lambda info: np.full(10**5 * 5 ** (info.iteration // 4 % 3), info.iteration))
        with stoker.Loader(source, None, steps=100, to="torch", device="cuda", memory=30e6) as loader:
            assert [batch.unique().tolist() for batch in loader] == [[number] for number in range(100)]
    """)


def test_the_dataloader(on_gpu):
    on_gpu("""
        import stoker.torch
        on_device = stoker.torch.DataLoader(Images(), 8, num_workers=4, device="cuda")
        for _ in range(2):
            assert [batch[0][:, 0, 0, 0].tolist() for batch in on_device] == [expected(n) for n in range(50)]
        assert next(iter(on_device))[1].is_cuda
        assert next(iter(stoker.torch.DataLoader(Images(), 8, num_workers=2, pin_memory=True)))[0].is_pinned()
    """)
