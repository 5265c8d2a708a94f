"""Train a small classifier on photographs, on any number of ranks. Started again, it resumes its checkpoint.

    torchrun --nproc-per-node 2 train.py PHOTOGRAPHS CHECKPOINT

Each line of the log has a checksum of the rank's batches since the line before. It stays the same whatever
happens to the workers, and after a resume on as many ranks.
"""

import argparse
import logging
import math
import os
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from photographs import Photographs
from torch import nn

import stoker

LOG_EVERY = 20
SAVE_EVERY = 100


def network(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 5, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, classes),
    )


def save(path: Path, checkpoint: dict) -> None:
    """A pod that is killed meanwhile leaves the last checkpoint whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name(f"{path.name}.partial"), "wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def train(loader: stoker.Loader, classes: int, steps: int, path: Path, device: torch.device) -> None:
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(network(classes).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    # A loader's state is the same on every rank, and loads at any world size.
    parts = {"model": model.module, "optimizer": optimizer, "loader": loader}
    done = checksum = 0
    if path.exists():
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])
        done = checkpoint["step"]
        logging.info("rank %d resumes after step %d", rank, done)

    for step, (images, labels) in zip(range(done + 1, steps + 1), loader, strict=False):
        checksum = zlib.crc32(labels, zlib.crc32(images, checksum))
        pixels = torch.from_numpy(images).to(device).permute(0, 3, 1, 2) / 127.5 - 1
        loss = nn.functional.cross_entropy(model(pixels), torch.from_numpy(labels).to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % LOG_EVERY == 0:
            logging.info("rank %d, step %d: loss %.4f, checksum %08x", rank, step, loss.item(), checksum)
            checksum = 0
        if rank == 0 and (step % SAVE_EVERY == 0 or step == steps):
            save(path, {"step": step} | {name: part.state_dict() for name, part in parts.items()})
            logging.info("saved step %d", step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photographs", type=Path, help="a folder that has a folder for each class")
    parser.add_argument("checkpoint", type=Path, help="a file that all ranks can read")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=32, help="of each rank")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")

    source = Photographs(args.photographs.absolute())
    with stoker.Loader(source, args.batch_size, shuffle=True, shard="auto", steps=math.inf) as loader:
        device = torch.device("cpu")
        if torch.cuda.is_available():
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        train(loader, len(source.classes), args.steps, args.checkpoint, device)
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
