"""`cases.py NAME ADDRESS` runs one case in the current folder, embedded and on the worker at ADDRESS.

Each dataset is written as its library's docs have it, and is used in the trainer first. That starts the
library's threads and opens its files, and gives the serial result.
"""

import io
import itertools
import logging
import logging.handlers
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import stoker

COUNT = 12
HERE = Path.cwd()
LOG = logging.handlers.BufferingHandler(10_000)


class Rows:
    def __init__(self, get, length=COUNT):
        self.get, self.length = get, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.get(index)


def logged(words):
    return [record.getMessage() for record in LOG.buffer if words in record.getMessage()]


def picture(index):
    return np.random.default_rng(index).integers(256, size=(48, 64, 3), dtype=np.uint8)


def listed(value):
    if hasattr(value, "items"):
        return {key: listed(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(listed, value))
    return value.tolist() if hasattr(value, "tolist") else value


def samples(source, **options):
    with stoker.Loader(source, None, **({} if "cluster" in options else {"workers": 2}) | options) as loader:
        return listed(list(loader))


def drop_in(dataset, *args, **options):
    from stoker.torch import DataLoader

    return DataLoader(dataset, *args, num_workers=2, **options)


def as_serial(dataset, *, on_worker=None):
    """`on_worker` stands in for a dataset that cannot be pickled."""
    serial = listed([dataset[index] for index in range(len(dataset))])
    assert samples(dataset) == serial
    assert samples(on_worker or dataset, cluster=ADDRESS) == serial
    assert listed(list(drop_in(dataset, None))) == serial


def as_inline(dataset, *, on_worker=True):
    """For random augmentations: the same draws anywhere, and others for each sample."""
    dataset[0]
    inline = samples(dataset, workers=0)
    assert len(set(map(repr, inline))) == len(dataset)
    assert samples(dataset) == inline
    assert not on_worker or samples(dataset, cluster=ADDRESS) == inline
    return inline


def case_torchvision():
    import torch

    # PyPI's build cannot load its compiled operators beside a CPU build of torch. Transforms need none.
    sys.path.append(os.path.join(sys.prefix, "torchvision"))
    for name in "nms", "qnms":
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")
    from torchvision import datasets, tv_tensors
    from torchvision.transforms import v2

    for index in range(COUNT):
        (HERE / f"images/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(index)).save(HERE / f"images/{index % 2}/{index}.png")
    fixed = v2.Compose([v2.ToImage(), v2.Resize((16, 16)), v2.ToDtype(torch.float32, scale=True)])
    dataset = datasets.ImageFolder(HERE / "images", fixed)
    theirs = listed(list(torch.utils.data.DataLoader(dataset, 4)))
    assert listed(list(drop_in(dataset, 4))) == theirs
    assert listed(list(stoker.Loader(dataset, 4, collate=stoker.Stack(), to="torch"))) == theirs
    assert isinstance(next(iter(stoker.Loader(dataset, 4)))[0][0], tv_tensors.Image)
    assert len(logged("each Image comes back as it is")) == 1

    crop = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip()])
    as_inline(Rows(lambda _: crop(tv_tensors.Image(picture(0).transpose(2, 0, 1)))), on_worker=False)


def case_albumentations():
    import albumentations as A

    def pipeline():
        return A.Compose([A.RandomCrop(24, 24), A.HorizontalFlip(), A.Rotate(p=1)], seed=137)

    for_image, for_mask = pipeline(), pipeline()
    pairs = as_inline(Rows(lambda _: [each(image=picture(0))["image"] for each in (for_image, for_mask)]))
    assert all(image == mask for image, mask in pairs)


def case_opencv():
    import cv2

    def sample(index):
        encoded = cv2.imencode(".png", cv2.resize(picture(index), (1920, 1080))[:8, :8])[1]
        return cv2.imdecode(encoded, cv2.IMREAD_COLOR)

    cv2.setNumThreads(2)
    as_serial(Rows(sample))
    assert cv2.getNumThreads() == 2
    assert samples(Rows(sample), env={"OPENCV_FOR_THREADS_NUM": "2"}) == samples(Rows(sample))
    as_inline(Rows(lambda _: cv2.randn(np.zeros(2), 0, 1)))


def case_monai():
    import nibabel
    from monai import data, transforms

    files = [{"image": str(HERE / f"{index}.nii.gz")} for index in range(COUNT)]
    for index, file in enumerate(files):
        nibabel.save(nibabel.Nifti1Image(picture(index)[:8, :8], np.eye(4)), file["image"])
    fixed = [transforms.LoadImaged("image", ensure_channel_first=True), transforms.ScaleIntensityd("image")]
    cached = data.CacheDataset(files, transforms.Compose(fixed), runtime_cache="processes", progress=False)
    theirs = [
        listed(batch)
        for batch in data.DataLoader(data.Dataset(files, transforms.Compose(fixed)), batch_size=4)
    ]
    cached[0]
    for _ in range(2):
        assert listed(list(drop_in(cached, 4, collate_fn=data.list_data_collate))) == theirs
    assert all(item is not None for item in cached._cache[:COUNT])
    assert listed(list(stoker.Loader(cached, 4, collate=stoker.Stack()))) == theirs
    noisy = transforms.Compose([*fixed, transforms.RandGaussianNoised("image", prob=1)])
    as_inline(data.Dataset(files[:1] * COUNT, noisy), on_worker=False)


def case_h5py():
    import h5py

    with h5py.File(HERE / "data.h5", "w") as file:
        file.create_dataset("x", data=[picture(index) for index in range(COUNT)], compression="gzip")

    def build():
        return Rows(h5py.File(HERE / "data.h5")["x"].__getitem__)

    as_serial(build(), on_worker=stoker.Factory(build))


def case_lmdb():
    import lmdb

    with lmdb.open(str(HERE / "db")) as database, database.begin(write=True) as writing:
        for index in range(COUNT):
            writing.put(b"%d" % index, picture(index).tobytes())

    def build():
        database = lmdb.open(str(HERE / "db"), readonly=True, lock=False, readahead=False)

        def get(index):
            with database.begin() as reading:
                return np.frombuffer(reading.get(b"%d" % index), np.uint8)[:99].copy()

        return Rows(get)

    as_serial(build(), on_worker=stoker.Factory(build))


def grouped_by_polars():
    import polars

    frame = polars.DataFrame({"key": np.arange(24_000) % COUNT, "value": np.arange(24_000)}).sort("key")
    return Rows(lambda key: frame.filter(polars.col("key") == key).group_by("key").sum()["value"].item())


def case_polars():
    dataset = grouped_by_polars()
    as_serial(dataset)
    serial = [dataset[index] for index in range(COUNT)]
    for options in {}, {"cluster": ADDRESS}:
        assert samples(stoker.Factory(grouped_by_polars), **options) == serial
    assert logged("set-up leaves threads of _polars")
    with stoker.Loader(range(4), workers=1) as unrelated:
        assert unrelated.stats()["start"] == "fork"


def case_a_fork_that_waits_for_lost_threads():
    stoker.reading.feed.LONG_WAIT = 0.5
    dataset = grouped_by_polars()
    dataset[0]
    with stoker.Loader(dataset, start="fork", workers=1) as loader:
        while not logged("has waited"):
            try:
                loader.block_till_ready_async_prefetch(3)
                raise AssertionError("polars works in a fork now")
            except TimeoutError:
                pass
    assert "polars-0" in logged("has waited")[0] and 'start="spawn"' in logged("has waited")[0]


def case_duckdb():
    import duckdb

    def sample(index):
        return duckdb.sql(f"select sum(range) from range(500000) where range % {COUNT} = {index}").fetchall()

    as_serial(Rows(sample))


def case_pyarrow():
    import pyarrow.compute
    import pyarrow.parquet
    import torch

    pyarrow.parquet.write_table(
        pyarrow.table({"x": range(COUNT * 1000)}), HERE / "x.parquet", row_group_size=1000
    )

    def build():
        with open(HERE / "set-ups", "a") as file:
            file.write(".")
        table = pyarrow.parquet.read_table(HERE / "x.parquet")
        scale = int(torch.ones(10**6).sum())
        return Rows(lambda index: scale * pyarrow.compute.sum(table["x"].slice(index * 1000, 1000)).as_py())

    dataset = build()
    as_serial(dataset, on_worker=stoker.Factory(build))
    assert samples(stoker.Factory(build), env={"OMP_NUM_THREADS": "2"}) == samples(dataset)
    assert (HERE / "set-ups").read_text() == "...", "set-up ran in each executor"


def case_pyav():
    import av

    with av.open(str(HERE / "film.mp4"), "w") as film:
        stream = film.add_stream("mpeg4", rate=10, width=64, height=48)
        for index in range(COUNT):
            film.mux(stream.encode(av.VideoFrame.from_ndarray(picture(index))))
        film.mux(stream.encode())

    def build():
        film = av.open(str(HERE / "film.mp4"))
        film.streams.video[0].thread_type = "AUTO"

        def frame(index):
            film.seek(0)
            return next(itertools.islice(film.decode(video=0), index, None)).to_ndarray(format="rgb24")[:4]

        frame(0)
        return Rows(frame)

    in_trainer = build()
    serial = listed([in_trainer[index] for index in range(COUNT)])
    for options in {}, {"cluster": ADDRESS}:
        assert samples(stoker.Factory(build), **options) == serial
    as_serial(Rows(lambda index: build()[index]))
    stoker.Loader(in_trainer, workers=1).close()
    assert logged("libavcodec")[-1].count("But it forks, since the source cannot be pickled")


def case_tensorstore():
    import tensorstore

    with stoker.Loader(Rows(lambda index: tensorstore.int64.name), workers=1) as loader:
        assert loader.stats()["start"] == "spawn"  # with no thread in sight, as 20 s after its last use
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(HERE / "zarr")}}
    made = tensorstore.open(spec, create=True, dtype=tensorstore.int64, shape=[COUNT, 3]).result()
    made.write(np.arange(3 * COUNT).reshape(-1, 3)).result()

    def build():
        array = tensorstore.open(spec).result()
        return Rows(lambda index: array[index].read().result())

    as_serial(build(), on_worker=stoker.Factory(build))


TEXTS = [" ".join(["the", "cat", "sat", "on", "a", "mat"][: 1 + index % 6]) for index in range(COUNT)]


def fast_tokenizer():
    import tokenizers
    import transformers

    words = ["[PAD]", "[UNK]", *TEXTS[5].split()]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="[PAD]", unk_token="[UNK]")


def case_tokenizers():
    import transformers

    tokenizer = fast_tokenizer()
    theirs = dict(tokenizer(TEXTS, padding=True, padding_side="left", pad_to_multiple_of=4))
    dataset = Rows(lambda index: tokenizer(TEXTS[index]))
    for options in {}, {"cluster": ADDRESS}:
        (batch,) = stoker.Loader(dataset, COUNT, collate=stoker.Pad(side="left", multiple=4), **options)
        assert {name: padded.data.tolist() for name, padded in batch.items()} == theirs
    collator = transformers.DataCollatorWithPadding(tokenizer)
    assert listed(list(drop_in(dataset, COUNT, collate_fn=collator))) == [
        dict(tokenizer(TEXTS, padding=True))
    ]


class Tokenized:
    def __init__(self):
        self.tokenizer, self.other = fast_tokenizer(), transformers.ByT5Tokenizer()

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.tokenizer(TEXTS[index], padding="max_length", max_length=8) | {"unused": 0}


def rerun():
    global transformers  # as at the top of a script
    import torch
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, input_ids, start_positions, end_positions):
            raise NotImplementedError

    class Trainer(stoker.torch.TrainerMixin, transformers.Trainer):
        stoker_cluster = ADDRESS

    names = ["start_positions", "end_positions"]
    arguments = transformers.TrainingArguments("out", use_cpu=True, report_to=[], label_names=names)
    next(iter(Trainer(Model(1, 1), arguments, train_dataset=Tokenized()).get_train_dataloader()))
    Trainer.stoker_key, stamped = "texts", Tokenized()
    stamped.stamp = os.getpid()
    next(iter(Trainer(Model(1, 1), arguments, train_dataset=stamped).get_train_dataloader()))
    print(*logged("its job is"), sep="\n")


def case_a_tokenizer_and_the_trainer_are_warm_on_the_next_run():
    for seed in "12":
        env = os.environ | {"PYTHONHASHSEED": seed}
        lines = subprocess.check_output([sys.executable, __file__, "rerun", ADDRESS], env=env, text=True)
    assert lines.count("its job is warm") == 2, lines


def case_datasets():
    import datasets

    table = datasets.Dataset.from_dict({"id": range(96), "tokens": [[index] * 3 for index in range(96)]})
    table.save_to_disk(HERE / "saved")
    table = datasets.load_from_disk(HERE / "saved")
    for options in {}, {"cluster": ADDRESS}:
        assert listed(list(stoker.Loader(table, 96, collate=stoker.Stack(), **options))) == [table[:]]
    assert listed(list(drop_in(table.with_format("torch"), 96))) == [table[:]]

    stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=16)
    with stoker.Loader(stream, None, workers=2) as loader:
        epochs = [list(loader) for _ in range(3)]
        assert not logged("set_epoch")
        stream.set_epoch(9)
        next(iter(loader))
        assert logged("own set_epoch was called in the trainer")
    assert epochs[0] != epochs[1] != epochs[2]
    assert all(sorted(seen, key=lambda row: row["id"]) == list(table) for seen in epochs)

    import torch

    assert listed(list(drop_in(stream, 8))) == listed(
        list(torch.utils.data.DataLoader(stream, 8, num_workers=2))
    )
    next(iter(stoker.Loader(stoker.Streams(lambda *_: stream, 1, resume="state"), None, workers=1)))
    assert logged("leaves its shuffle buffer out of its state")


def case_webdataset():
    import torch
    import webdataset

    with webdataset.ShardWriter(str(HERE / "%d.tar"), maxcount=3, verbose=0) as shards:
        for index in range(COUNT):
            shards.write({"__key__": str(index), "png": picture(index)[:4], "cls": index})
    dataset = (
        webdataset.WebDataset(f"{HERE}/{{0..3}}.tar", shardshuffle=False)
        .decode("rgb8")
        .to_tuple("png", "cls")
    )
    serial = listed(list(dataset))
    assert samples(dataset) == serial
    theirs = listed(list(torch.utils.data.DataLoader(dataset, 2, num_workers=2)))
    assert listed(list(drop_in(dataset, 2))) == theirs
    assert listed(list(drop_in(dataset, 2, cluster=ADDRESS))) == theirs


def case_loguru():
    from loguru import logger

    logger.remove()
    logger.add(records := io.StringIO(), enqueue=True, format="{message}")
    for _ in range(5):
        for _ in drop_in(Rows(lambda index: logger.info("x" * 2000) or index, 10**6), 64):
            break
        logger.info("from the trainer")
        logger.complete()
    assert records.getvalue().count("from the trainer") == 5


def case_ddp_exits_in_silence():
    code = """if True:
        import os, torch, stoker
        store = "file://" + os.path.abspath("store")
        torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(9999, 1))
        loader = stoker.Loader([torch.ones(9999)] * 8, 4, to="torch", workers=1)
        for batch in loader:
            loss = model(batch).sum()
            loss.backward()
        torch.distributed.all_reduce(batch, async_op=True).wait()
        torch.distributed.destroy_process_group()
    """
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    assert (
        subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, check=True).stderr == b""
    )


if __name__ == "__main__":
    name, ADDRESS = sys.argv[1:]
    logging.getLogger("stoker").setLevel(logging.INFO)
    logging.getLogger("stoker").handlers += [LOG, logging.StreamHandler()]
    (rerun if name == "rerun" else globals()[f"case_{name}"])()
