"""The two fields of contestants: for workloads on indexed sources, and for those that start from files."""

from types import ModuleType

from benchmarks.race import contestants
from benchmarks.race.pipelines import contestants as on_files
from benchmarks.race.workloads import WORKLOADS

INDEXED, PIPELINES = "indexed", "pipelines"
FIELDS = {INDEXED: contestants.CONTESTANTS, PIPELINES: on_files.CONTESTANTS}


def field_of(workload: str) -> str:
    return PIPELINES if WORKLOADS[workload].data else INDEXED


def contestants_of(workload: str) -> dict[str, ModuleType]:
    return FIELDS[field_of(workload)]
