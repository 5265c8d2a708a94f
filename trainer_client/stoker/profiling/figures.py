"""The parts of a report. Their fields are the keys of `--json`, so they only ever grow."""

from msgspec import Struct

from stoker_worker.profiling.events import Label


class Source(Struct):
    name: str
    kind: str | None = None  # indexed, callback, map, iterable, streams or pipeline
    length: int | None = None
    streams: int = 0
    factory: bool = False


class Import(Struct):
    module: str
    imported_by: str | None
    self_seconds: float
    seconds: float


class Function(Struct):
    function: str
    file: str
    line: int
    self_seconds: float
    seconds: float


class Attribute(Struct):
    path: str
    type: str
    bytes: int
    seconds: float
    error: str | None


class Pickle(Struct):
    bytes: int
    seconds: float
    attributes: list[Attribute]
    problem: str | None


class Startup(Struct):
    seconds: float
    import_seconds: float
    setup_seconds: float
    executor_seconds: float
    imports: list[Import]
    functions: list[Function]
    pickle: Pickle | None


class Slow(Struct):
    index: Label
    stream: int | None
    seconds: float
    cpu_seconds: float
    bytes: int
    function: str | None
    finished: bool


class Samples(Struct):
    count: int
    mean_seconds: float  # cpu_seconds + waiting_seconds; the three after those come on top
    p50_seconds: float
    p90_seconds: float
    p99_seconds: float
    max_seconds: float
    cpu_seconds: float
    waiting_seconds: float
    queued_seconds: float  # for a core
    collate_seconds: float
    copy_seconds: float
    mean_bytes: float
    max_bytes: int
    slowest: list[Slow]
    functions: list[Function]


class Step(Struct):
    source: str
    step: str
    seconds: float  # for each item that the pipeline delivers
    share: float


class Run(Struct):
    batch_size: int | None
    executors: int
    workers: list[str]
    bandwidth: float | None
    samples_per_second: float | None
    restarts: int
    local_executors: int
    cores: int


class Advice(Struct):
    batch_seconds: float
    batch_bytes: float
    step_time: float | None = None
    executors_needed: int | None = None
    cores_needed: int | None = None
    bandwidth_needed: float | None = None
    limit: str | None = None  # workers, stream, network, keys, objects or unexplained; None if it keeps up
    notes: list[str] = []
    trainer_seconds: float = 0.0
    delivered_seconds: float | None = None


class Finding(Struct):
    cause: str
    subject: Label | None
    seconds: float
    summary: str
    fix: str


class Error(Struct):
    stage: str  # import, setup, samples or cluster
    message: str
    index: Label | None = None
    traceback: str = ""
    cut_short: bool = False


class Figures(Struct):
    verdict: str
    findings: list[Finding]
    error: Error | None
    interrupted: bool
    source: Source
    startup: Startup
    samples: Samples | None
    run: Run
    advice: Advice | None
    steps: list[Step] = []
