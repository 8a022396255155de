"""Takes the docs' speed figures, and writes the tables and plots from the stored rows.

python -m benchmarks.figures take NAME...   # or gpu, or cpu, for all of that kind
python -m benchmarks.figures write
"""

import argparse
import shutil
import sys

from benchmarks.figures import pages, plots, store
from benchmarks.figures.measurements import ON_CPU, ON_GPU

MEASUREMENTS = ON_GPU | ON_CPU
GROUPS = {"gpu": list(ON_GPU), "cpu": list(ON_CPU)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    take = commands.add_parser("take", help="measure, replace the stored rows, and write")
    take.add_argument("names", nargs="+", choices=[*GROUPS, *MEASUREMENTS])
    commands.add_parser("write", help="only write").set_defaults(names=[])
    names = [each for name in parser.parse_args().names for each in GROUPS.get(name, [name])]
    if (need_gpu := [name for name in names if name in ON_GPU]) and not shutil.which("nvidia-smi"):
        parser.error(f"this machine has no NVIDIA GPU, which is needed for {', '.join(need_gpu)}")
    for name in names:
        print(f"Taking {name}", file=sys.stderr)
        store.write(name, MEASUREMENTS[name]())
    pages.write()
    plots.write()


if __name__ == "__main__":
    main()
