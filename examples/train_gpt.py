"""Train a small GPT on a mix of corpora, and resume it on any number of ranks.

    torchrun --nproc-per-node 2 examples/train_gpt.py
    torchrun --nproc-per-node 4 examples/train_gpt.py --resume gpt-run/step-20

Each step prints a digest of its global batch, which is the same on any number of ranks. It also runs under
plain `python`. Without --corpus it trains on the text that python_corpora.py writes. It downloads
GPT-2's tokenizer from Hugging Face.

The ranks share a worker, which stays warm for ten minutes after the run. `stoker node --stop` ends it sooner.
"""

import argparse
import functools
import hashlib
import math
import os
from pathlib import Path
from typing import Any

import python_corpora
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from tokenizers import Tokenizer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import stoker

WIDTH, HEADS, LAYERS = 64, 4, 2
SHORTEST = 40  # characters

Batch = dict[str, torch.Tensor]


def long_enough(record: dict[str, str]) -> bool:
    return len(record["text"]) >= SHORTEST


def tokenize(tokenizer: Tokenizer, records: list[dict[str, str]]) -> list[list[int]]:
    texts = [record["text"] + "<|endoftext|>" for record in records]
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]


def packed_rows(corpora: list[tuple[str, float, str]], tokenizer: Tokenizer, length: int) -> stoker.Pipeline:
    sources = {name: stoker.read(paths, columns=["text"]) for name, _, paths in corpora}
    return (
        stoker.mix(sources, {name: float(weight) for name, weight, _ in corpora})
        .filter(long_enough)
        .map(functools.partial(tokenize, tokenizer), batch=256)
        .pack(length, method="best_fit", overlong="split")  # so the weights count rows, and not documents
    )


class GPT(nn.Module):
    def __init__(self, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(length, WIDTH)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
        """The loss of each token that follows another of its document. Padding, segment 0, has none."""
        visible = (segments[:, :, None] == segments[:, None, :]).tril()  # a document's own earlier tokens
        mask = ~visible.repeat_interleave(HEADS, dim=0)
        hidden = self.tokens(tokens) + self.positions(positions)
        for layer in self.layers:
            hidden = layer(hidden, mask)
        scored = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
        logits = self.norm(hidden[:, :-1][scored]) @ self.tokens.weight.T
        return nn.functional.cross_entropy(logits, tokens[:, 1:][scored], reduction="none")


class Training:
    """The model, its optimizer and the count of steps, as a Stateful for torch's distributed checkpoint."""

    def __init__(self, model: nn.Module) -> None:
        self.model = nn.parallel.DistributedDataParallel(model)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        self.step = 0

    def learn(self, batch: Batch) -> float:
        """Returns the mean loss over the tokens of all ranks, which is the same however they are split."""
        losses = self.model(**batch)
        totals = torch.stack([losses.detach().sum(), losses.new_tensor(len(losses))])
        dist.all_reduce(totals)
        self.optimizer.zero_grad()
        (losses.sum() / totals[1] * dist.get_world_size()).backward()  # since ranks' gradients are averaged
        self.optimizer.step()
        self.step += 1
        return float(totals[0] / totals[1])

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        model, optimizer, self.step = state["model"], state["optimizer"], state["step"]
        set_state_dict(self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer)


def global_digest(batch: Batch) -> str:
    own = torch.cat([batch["tokens"], batch["positions"], batch["segments"]], dim=1)
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, own)
    return hashlib.sha256(torch.cat(parts).cpu().numpy()).hexdigest()[:16]


def report(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def default_corpora(folder: Path) -> list[tuple[str, float, str]]:
    if dist.get_rank() == 0 and not folder.exists():
        python_corpora.write(folder)
    dist.barrier()
    return [(name, weight, str(folder / name)) for name, weight in python_corpora.WEIGHTS.items()]


def train(args: argparse.Namespace, device: torch.device) -> None:
    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    loader = stoker.Loader(
        packed_rows(args.corpus or default_corpora(args.out / "corpora"), tokenizer, args.length),
        args.batch_size // dist.get_world_size(),
        shuffle=True,
        steps=math.inf,
        shard="auto",
        to="torch",
        device=device,
        cluster=os.environ.get("STOKER_ADDRESS") or "node",  # so the ranks tokenise each record only once
    )
    with loader:
        torch.manual_seed(0)
        training = Training(GPT(tokenizer.get_vocab_size(), args.length).to(device))
        state = {"training": training, "loader": loader}  # any rank's loader stands for all
        if args.resume:
            dcp.load(state, checkpoint_id=args.resume)
        for _, batch in zip(range(training.step, args.steps), loader, strict=False):
            loss = training.learn(batch)
            report(f"step {training.step}: loss {loss:.4f}, batch {global_digest(batch)}")
            if training.step % args.save_every == 0:
                dcp.save(state, checkpoint_id=args.out / f"step-{training.step}")
        rows = {name: counts["items"] for name, counts in loader.stats()["sources"].items()}
        report(f"rows that rank 0 took: {rows}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--corpus",
        nargs=3,
        action="append",
        metavar=("NAME", "WEIGHT", "PATHS"),
        help='a folder, glob or URL of files with a column "text"; repeat it to mix several',
    )
    parser.add_argument("--out", type=Path, default=Path("gpt-run"), help="a folder that all ranks see")
    parser.add_argument("--resume", type=Path, metavar="CHECKPOINT")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=20, metavar="STEPS")
    parser.add_argument("--batch-size", type=int, default=8, help="rows a step, over all ranks")
    parser.add_argument("--length", type=int, default=128, help="tokens a row")
    args = parser.parse_args()
    if args.batch_size % int(os.environ.get("WORLD_SIZE", 1)):
        parser.error("--batch-size must be a multiple of the number of ranks")

    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
