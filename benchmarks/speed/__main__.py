"""Run the speed benchmarks (`make bench`), and print the results as a Markdown table.

python benchmarks/speed [PART ...]

Requires Linux, wrk and GNU time. The part `soak` takes 20 minutes, and runs only when named.
"""

import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

from cases import measure_seconds, print_row


def measure_startup():
    commands = {
        "`leafwise --help`": [Path(sys.executable).with_name("leafwise"), "--help"],
        "`import leafwise`": [sys.executable, "-c", "import leafwise"],
    }
    for name, command in commands.items():
        print_row(name, "", measure_seconds(partial(subprocess.check_output, command), 9), unit="s")


PARTS = ["starting", "in_process", "over_http", "routes", "over_kafka", "command_line", "at_scale"]
PARTS += ["growth", "traffic", "models"]  # these print separate tables

print("| Work | Offers × covariates | leafwise | Baseline |\n| --- | --- | --- | --- |")
for part in sys.argv[1:] or PARTS:
    if part == "starting":
        measure_startup()
    else:
        import_module(part).run_benchmarks()
