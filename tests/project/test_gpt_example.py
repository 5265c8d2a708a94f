"""examples/train_gpt.py, with GPT-2's tokenizer from the Hugging Face hub."""

import ast
import importlib
import os
import re
import sys
from pathlib import Path

import node_workers
import places
import pytest
import torch

import stoker

pytestmark = [pytest.mark.long, pytest.mark.timeout(400)]
pytest.importorskip("tokenizers")

EXAMPLES = Path(__file__).parents[2] / "examples"
TORCHRUN = "-m", "torch.distributed.run"
ON_LOOPBACK = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
# The same torchrun, whose ranks are forks that have torch already: importing it is most of a rank's time.
FORKING_TORCHRUN = (
    "-c",
    "import torch._dynamo, torch.distributed.checkpoint, torch.distributed.run as run; run.main()",
    *("--run-path", "--start-method=fork"),
)

node = node_workers.node


def train(folder, launcher, *arguments):
    """The digest and the loss of each step, and the rows that rank 0 took of each source."""
    env = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    env |= {"PYTHONPATH": str(EXAMPLES), "STOKER_NODE_IDLE_SECONDS": "400"}
    small = "--steps", "5", "--save-every", "3", "--batch-size", "4", "--length", "64"
    command = sys.executable, *launcher, EXAMPLES / "train_gpt.py", *small, *arguments
    output = places.run(*command, cwd=folder, env=os.environ | env).stdout
    steps = re.findall(r"step (\d+): loss (\S+), batch (\w+)", output)
    digests = {int(step): digest for step, _, digest in steps}
    losses = {int(step): float(loss) for step, loss, _ in steps}
    return digests, losses, ast.literal_eval(re.search(r"rank 0 took: (.*)", output)[1])


def test_a_checkpoint_of_2_ranks_resumes_on_1_and_on_4_to_the_same_batches_and_losses(tmp_path, node):
    digests, losses, rows = train(tmp_path, (*TORCHRUN, *ON_LOOPBACK, "--nproc-per-node=2"))
    assert len(set(digests.values())) == 5 and losses[5] < losses[1]
    assert rows.keys() == {"code", "licences", "reference"} and sum(rows.values()) == 10
    assert (len(node.events("trainer_connected")), len(node.events("job_started"))) == (2, 1)

    corpora = tmp_path / "gpt-run/corpora"
    by_name = [
        *("--corpus", "reference", "0.5", corpora / "reference/*.parquet"),
        *("--corpus", "code", "0.3", corpora / "code/*.jsonl.gz"),
        *("--corpus", "licences", "0.2", corpora / "licences/*.arrow"),
    ]
    four = *FORKING_TORCHRUN, *ON_LOOPBACK, "--nproc-per-node=4"
    for ranks, launcher, arguments in (1, (), by_name), (4, four, []):
        later, later_losses, rows = train(tmp_path, launcher, "--resume", "gpt-run/step-3", *arguments)
        assert later == {step: digests[step] for step in (4, 5)}
        assert later_losses == pytest.approx({step: losses[step] for step in (4, 5)}, abs=0.002)
        assert sum(rows.values()) == 8 // ranks


def test_a_document_has_the_same_losses_packed_as_alone_and_padding_has_none(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    torch.manual_seed(0)
    model = importlib.import_module("train_gpt").GPT(vocabulary=10, length=10)

    def losses(*documents):
        (row,) = stoker.Pipeline(documents).pack(10)
        return model(**{name: torch.from_numpy(values)[None] for name, values in row.items()}).tolist()

    first, second = [1, 2, 3], [4, 5, 6, 7]
    assert len(losses(first, second)) == 2 + 3
    assert losses(first, second) == pytest.approx(losses(first) + losses(second), abs=1e-5)
    assert losses(second)[:2] == pytest.approx(losses(second[:3]), abs=1e-5)  # no token sees a later one
