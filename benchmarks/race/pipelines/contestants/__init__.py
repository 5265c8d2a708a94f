"""One module a contestant, for the workloads that start from files.

Each has `TITLE`, `PACKAGE`, `IMPORTS` and `variants(workload)`, as in `race.contestants`, and `load(job)`: a
context that gives a `Loading`. All of `load` is on the clock. It may have:

- `converted(job)`, which first runs off the clock, and keeps its files.
- `BURST`: the documents that it takes at a time, if that is more than a row group for each worker.
- `ELASTIC`, if it resumes: whether on another world size. `EXACT = False` if it then loses records.
- `notes(workload)`: what the report should say of it.
- `trial(job, seconds, tree)`, in place of the steady trial.
"""

from benchmarks.race.pipelines.contestants import (
    ceiling,
    datasets,
    grain,
    litdata,
    stoker,
    webdataset,
    zephon,
)

CONTESTANTS = {
    module.__name__.rpartition(".")[2]: module
    for module in (stoker, grain, zephon, datasets, litdata, webdataset, ceiling)
}

SHARED_IMPORTS = "PIL.JpegImagePlugin", "pyarrow.parquet", "tokenizers"

# A worker has one core. The peers call no service, and keep their own files in the race's folder.
ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "HF_DATASETS_CACHE": "datasets-cache",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "LITDATA_CACHE_DIR": "litdata-cache",
    "ZEPHON_CATALOG_DIR": "zephon-catalog",
}
