"""What capture costs in time and memory, beside the plain loop and the usual alternatives."""

import argparse
import tempfile
from pathlib import Path

from transformers.utils import logging

from benchmarks.capture import batches, disk, long_runs, memory, peers, twins
from benchmarks.capture.setting import Setting
from benchmarks.timing import hardware

# Memory goes first, while the process holds no large model.
PARTS = {
    "memory": memory.report,
    "batches": batches.report,
    "long": long_runs.report,
    "disk": disk.report,
    "peers": peers.report,
    "forward": twins.report_forward,
    "training": twins.report_training,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--folder", type=Path, help="on the disk to measure (default: temporary)")
    parser.add_argument("--layers", type=int, default=12, help="fewer, for a quick trial")
    parser.add_argument("--steps", type=int, default=3, help="calls in each loop beside peers")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1.0, help="less, for a quick trial")
    options = vars(parser.parse_args())
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    only, parent = options.pop("only"), options.pop("folder")
    print(hardware(options["device"]))
    for name in (name for name in PARTS if name in only):
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            print(f"\n## {name}\n", flush=True)
            PARTS[name](Setting(folder=Path(folder), **options))


main()
