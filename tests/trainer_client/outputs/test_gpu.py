"""On a real GPU. Each case is a process of its own, so that it decides when CUDA starts."""

import glob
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
    def run(code, *needs, gpus=1):
        missing = [f"{name} is not installed" for name in needs if not importlib.util.find_spec(name)]
        found = len(glob.glob("/dev/nvidia[0-9]*"))
        if "import torch" in code and not torch.backends.cuda.is_built():
            missing.append("this build of torch has no CUDA")
        if reasons := [f"it needs {gpus} GPU(s), and there are {found}"] * (found < gpus) + missing:
            monkeypatch.delenv("STOKER_TESTS_MUST_RUN", raising=False)  # CI never has one
            pytest.skip(reasons[0])
        result = subprocess.run(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(code)], capture_output=True, text=True
        )
        assert result.returncode == 0 and "cannot pin" not in result.stderr, result.stderr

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


def test_a_slow_copy_keeps_its_slot(on_gpu):
    on_gpu("""
        import torch
        from stoker.outputs.to_torch import _side_stream
        results = []
        for images, labels, _ in stoker.Loader(Images(), 8, to="torch", device="cuda", workers=4, prefetch=2):
            with torch.cuda.stream(_side_stream(0)):
                torch.cuda._sleep(20_000_000)
            results.append((images.amin((1, 2, 3)), images.amax((1, 2, 3)), labels % 251))
        check(results)
    """)


def test_next_does_not_wait_for_a_kernel(on_gpu):
    on_gpu("""
        import torch
        loader = stoker.Loader(Images(), 8, to="torch", device="cuda", workers=4, prefetch=4)
        for batch in loader:
            pass  # pins the slots, and fills torch's pools
        torch.cuda._sleep(10_000_000_000)
        slept = torch.cuda.current_stream().record_event()
        assert len([None for _, batch in zip(range(3), loader)]) == 3 and not slept.query()
    """)


def test_another_gpu_leaves_the_first_alone(on_gpu):
    on_gpu(
        """
        import torch
        batches = list(stoker.Loader(Images(), 8, to="torch", device="cuda:1", workers=2))
        assert batches[0][0].device.index == 1 and not torch._C._cuda_hasPrimaryContext(0)
        """,
        gpus=2,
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
        import torch
        source = stoker.Callback(lambda info: np.full(10**5 * 5 ** (info.iteration // 4 % 3), info.iteration))
        with stoker.Loader(source, None, steps=100, to="torch", device="cuda", memory=30e6) as loader:
            assert [batch.unique().tolist() for batch in loader] == [[number] for number in range(100)]
    """)


MANY_ARRAYS = """
        def fields(index):
            dtypes = 20 * (np.float32, np.int64, np.uint8)
            return [np.full((3, 50), (index + at) % 251, dtype) for at, dtype in enumerate(dtypes)]

        def stacked(number):
            return [np.stack(rows) for rows in zip(*map(fields, range(4 * number, 4 * number + 4)))]

        def check_fields(results):
            assert len(results) == 30
            for number, arrays in enumerate(results):
                for seen, wanted in zip(arrays, stacked(number), strict=True):
                    assert seen.dtype == wanted.dtype and np.array_equal(seen, wanted)

        source = stoker.Callback(lambda info: fields(info.idx_in_epoch))
"""


def test_many_small_tensors_share_a_copy(on_gpu):
    on_gpu(
        MANY_ARRAYS
        + """
        import io, torch
        results = []
        with stoker.Loader(source, 4, steps=30, to="torch", device="cuda", workers=4) as loader:
            with torch.cuda.stream(torch.cuda.Stream()):
                for batch in loader:
                    torch.cuda._sleep(20_000_000)
                    results.append([leaf.clone() for leaf in batch])
        torch.cuda.synchronize()
        check_fields([[leaf.cpu().numpy() for leaf in leaves] for leaves in results])
        assert len({leaf.untyped_storage().data_ptr() for leaf in batch}) == 3
        assert all(leaf.is_cuda and leaf.stride() == (150, 50, 1) for leaf in batch)
        torch.save(batch, io.BytesIO())
        loss = (torch.ones(50, device="cuda", requires_grad=True) * batch[0]).sum()
        batch[3].add_(1)
        loss.backward()
        """
    )


def test_many_small_cupy_arrays_share_a_copy(on_gpu):
    on_gpu(
        MANY_ARRAYS
        + """
        import cupy
        with stoker.Loader(source, 4, steps=30, to="cupy", workers=4) as loader:
            kept = list(loader)
        check_fields([[leaf.get() for leaf in batch] for batch in kept])
        assert len({leaf.data.mem.ptr for leaf in kept[0]}) == 3
        """,
        "cupy",
    )


def test_the_dataloader(on_gpu):
    on_gpu("""
        import torch, stoker.torch
        on_device = stoker.torch.DataLoader(Images(), 8, num_workers=4, device="cuda")
        for _ in range(2):
            assert [batch[0][:, 0, 0, 0].tolist() for batch in on_device] == [expected(n) for n in range(50)]
        assert next(iter(on_device))[1].is_cuda
        assert next(iter(stoker.torch.DataLoader(Images(), 8, num_workers=2, pin_memory=True)))[0].is_pinned()
    """)
