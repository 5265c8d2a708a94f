"""The process that a trial runs in: `python -m benchmarks.trial CALL RESULT_FILE`.

CALL is a "call" from the JSON report, so one trial can be run again by hand, or under a profiler.
"""

import json
import pkgutil
import sys
from pathlib import Path

if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    trial = pkgutil.resolve_name(arguments.pop("trial"))
    Path(sys.argv[2]).write_text(json.dumps(trial(**arguments)))
