"""Run by test_frameworks.py, alone or as a rank under torchrun: `under_frameworks.py FOLDER`.

Each case trains with the real library, and holds what the steps saw against torch's DataLoader under the same
library, or against a run that was not interrupted.
"""

import gc
import itertools
import logging
import os
import sys
import traceback
import warnings
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from torch import distributed
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torch_datasets import Made, Split

import stoker.torch
from stoker.torch import DataLoader

FOLDER = Path(sys.argv[1])
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LENGTH = 12 * WORLD  # six batches of two for each rank


def sample(index):
    return {"index": index, "noise": torch.rand(()), "ours": run_by_stoker()}


def run_by_stoker():
    return any(
        frame.f_globals.get("__name__") == "stoker_worker.executor.runner"
        for frame, _ in traceback.walk_stack(None)
    )


class Stream(Split):
    def __iter__(self):
        return (sample(number) for number, _ in super().__iter__())


def row(batch):
    return batch["index"].tolist(), batch["noise"].tolist(), bool(batch["ours"].all())


def indices(rows):
    return [each[0] for each in rows]


def assert_shared_out(rows):
    """Over all ranks, the epoch has each sample once, and Stoker made them."""
    everyone = [None] * WORLD if WORLD > 1 else [rows]
    if WORLD > 1:
        distributed.all_gather_object(everyone, rows)
    assert sorted(itertools.chain(*indices(itertools.chain(*everyone)))) == list(range(LENGTH)), everyone
    assert all(ours for *_, ours in rows)


def shuffled(cls=DataLoader, seed=1, **options):
    return cls(
        Made(LENGTH, sample), 2, shuffle=True, generator=torch.Generator().manual_seed(seed), **options
    )


def streamed(seed=1):
    return DataLoader(Stream(LENGTH), 2, num_workers=2, generator=torch.Generator().manual_seed(seed))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.seen.append(row(batch))
        return self.layer(batch["noise"][:, None]).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loader, folder=None, resume=None, exact=True, **options):
    saving = {"dirpath": FOLDER / str(folder), "save_top_k": -1}
    savers = [
        lightning.pytorch.callbacks.ModelCheckpoint(filename="{step}", every_n_train_steps=1, **saving),
        lightning.pytorch.callbacks.ModelCheckpoint(filename="{epoch}", every_n_epochs=1, **saving),
    ]
    module = Module()
    lightning.Trainer(
        **ON_CPUS,
        max_epochs=3,
        callbacks=savers * bool(folder) + [stoker.torch.lightning.Resume()] * exact,
        enable_checkpointing=bool(folder),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    ).fit(module, loader, ckpt_path=resume and FOLDER / f"{resume}.ckpt")
    return module.seen


ON_CPUS = {"accelerator": "cpu", "devices": WORLD, "strategy": "ddp" if WORLD > 1 else "auto"}


def under_lightning():
    whole = fit(shuffled(num_workers=1), "map", exact=False)
    assert indices(whole) == indices(fit(shuffled(data.DataLoader, num_workers=1), exact=False))
    assert_shared_out(whole[6:12])
    for checkpoint, steps in ("step=8", 8), ("step=12", 12), ("epoch=0", 6):
        resumed = fit(
            shuffled(seed=2, num_workers=1), resume=f"map/{checkpoint}", exact="epoch" in checkpoint
        )
        assert resumed == whole[steps:], checkpoint


def piped():
    pipeline = stoker.Pipeline(range(LENGTH)).filter(lambda _: True).map(sample)
    return stoker.Loader(pipeline, 2, shuffle=True, shard=(RANK, WORLD), to="torch", workers=0)


def under_lightning_without_a_length_or_with_a_limit():
    for limit, checkpoint, steps in (1.0, "step=8", 8), (4, "epoch=0", 4):
        whole = fit(piped(), f"pipeline{steps}", limit_train_batches=limit)
        assert (
            fit(piped(), resume=f"pipeline{steps}/{checkpoint}", limit_train_batches=limit) == whole[steps:]
        )
    whole = fit(streamed(), "stream")
    for checkpoint, steps in ("step=2", 2), ("step=5", 5), ("epoch=0", 6):
        assert fit(streamed(2), resume=f"stream/{checkpoint}") == whole[steps:], checkpoint
    whole = fit(shuffled(), "cut", limit_train_batches=4)
    assert fit(shuffled(seed=2), resume="cut/epoch=0", limit_train_batches=4) == whole[4:]


def loop(loader, epochs, after_step=lambda step: None):
    seen = []
    for _ in range(epochs):
        for batch in loader:
            seen.append(row(batch))
            after_step(len(seen))
    return seen


def under_fabric():
    fabric = lightning.Fabric(**ON_CPUS)
    fabric.launch()
    loader = stoker.torch.prepare(fabric, shuffled(num_workers=1))
    whole = loop(loader, 3, lambda step: fabric.save(FOLDER / f"fabric-{step}", {"loader": loader}))
    assert indices(whole) == indices(
        loop(fabric.setup_dataloaders(shuffled(data.DataLoader, num_workers=1)), 3)
    )
    assert loop(fabric.setup_dataloaders(shuffled(num_workers=1)), 1) == whole[:6]
    assert_shared_out(whole[6:12])
    for steps in 6, 8:
        resumed = stoker.torch.prepare(fabric, shuffled(seed=2, num_workers=1))
        fabric.load(FOLDER / f"fabric-{steps}", {"loader": resumed})
        assert loop(resumed, 2) == whole[steps:]


def under_accelerate():
    def run(make, name, resume=None):
        accelerator = accelerate.Accelerator(cpu=True)
        loader = stoker.torch.prepare(accelerator, make(2 if resume else 1))
        assert accelerator.prepare(loader) is loader
        accelerator.register_for_checkpointing(loader)
        if resume:
            accelerator.wait_for_everyone()
            accelerator.load_state(FOLDER / f"{name}-{resume}")
            return loop(loader, 2)
        return loop(
            loader, 3, lambda step: step in (6, 8) and accelerator.save_state(FOLDER / f"{name}-{step}")
        )

    whole = run(lambda seed: shuffled(seed=seed, num_workers=1), "map")
    stock = accelerate.Accelerator(cpu=True).prepare(shuffled(data.DataLoader, num_workers=1))
    assert indices(whole) == indices(loop(stock, 3))
    assert_shared_out(whole[6:12])
    for steps in 6, 8:
        assert run(lambda seed: shuffled(seed=seed, num_workers=1), "map", steps) == whole[steps:]
    whole = run(streamed, "stream")
    assert_shared_out(whole[:6])
    assert run(streamed, "stream", 8)[:4] == whole[8:12]

    told = []
    logging.getLogger("stoker").addFilter(lambda record: told.append(record.getMessage()))
    swapped = accelerate.Accelerator(cpu=True).prepare(shuffled())
    assert "stoker.torch.prepare" in told[0] and len(loop(swapped, 1)) == 6


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def forward(self, index, noise, ours, return_loss=True):
        self.seen.append(row({"index": index, "noise": noise, "ours": ours}))
        return {"loss": self.layer(noise[:, None]).sum()}


class OnStoker(stoker.torch.TrainerMixin, transformers.Trainer):
    pass


def under_the_trainer():
    def train(cls, dataset, name, resume=None, **options):
        arguments = transformers.TrainingArguments(
            FOLDER / name,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            ddp_backend="gloo" if WORLD > 1 else None,
            dataloader_num_workers=1,
            **{"max_steps": 18, "save_steps": 8} | options,
        )
        trainer = cls(Model(), arguments, train_dataset=dataset)
        trainer.train(resume_from_checkpoint=resume and str(FOLDER / name / resume))
        trainer.accelerator.wait_for_everyone()
        return trainer, list(trainer.model.seen)

    trainer, whole = train(OnStoker, Made(LENGTH, sample), "trainer")
    assert_shared_out(whole[6:12])
    assert indices(whole) == indices(train(transformers.Trainer, Made(LENGTH, sample), "stock")[1])
    assert train(OnStoker, Made(LENGTH, sample), "trainer", "checkpoint-8")[1] == whole[8:]
    trainer.model.seen.clear()
    assert "eval_loss" in trainer.evaluate(Made(LENGTH, sample))
    assert_shared_out(trainer.model.seen)
    options = {"max_steps": 8, "save_steps": 2}
    whole = train(OnStoker, Stream(LENGTH), "streaming", **options)[1]
    for steps in 2, 6:  # the second is at the stream's end
        assert (
            train(OnStoker, Stream(LENGTH), "streaming", f"checkpoint-{steps}", **options)[1] == whole[steps:]
        )


def with_plain_ranks():
    torch.manual_seed(RANK)
    pipe = IterableWrapper(range(LENGTH)).shuffle().sharding_filter()
    assert_shared_out([(batch.tolist(), None, True) for batch in DataLoader(pipe, 2, num_workers=2)])
    torch.manual_seed(0)
    noise = torch.cat([batch["noise"] for batch in DataLoader(Made(4, sample), 2)])
    everyone = [torch.empty(4) for _ in range(WORLD)]
    distributed.all_gather(everyone, noise)
    assert len(torch.cat(everyone).unique()) == 4 * WORLD


warnings.simplefilter("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
if WORLD > 1:
    distributed.init_process_group("gloo")
    with_plain_ranks()
else:
    under_lightning_without_a_length_or_with_a_limit()
for case in under_lightning, under_fabric, under_accelerate, under_the_trainer:
    case()
    print(f"rank {RANK}: {case.__name__} is well", flush=True)
gc.collect()
if WORLD > 1:
    distributed.barrier()
    distributed.destroy_process_group()
