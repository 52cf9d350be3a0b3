"""Writes the fixtures that hold later releases to this one. It never rewrites any that exist.

python -m tests.release.freeze files       # golden checkpoints, in fixtures/released
python -m tests.release.freeze programs    # the manual, examples and names, in fixtures/programs
"""

import argparse
import shutil
from pathlib import Path

import tsckpt
from tests import manual
from tests.frameworks import test_released_states as framework_states
from tests.frameworks import test_trainer
from tests.release import test_files, test_states
from tests.release.test_programs import PROGRAMS
from tests.support import RELEASED

ROOT = Path(__file__).parents[2]


def freeze_files(version):
    folder = RELEASED / version
    if not folder.exists():
        test_files.write(folder)
    for name, write in (
        test_states.SAMPLES | framework_states.SAMPLES | test_trainer.SAMPLES
    ).items():
        if not (folder / "states" / name).exists():
            write(folder / "states" / name)


def freeze_programs(version):
    folder = PROGRAMS / version
    (folder / "manual").mkdir(parents=True)
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        if text := manual.programs_of(page):
            (folder / "manual" / page.name).write_text(text)
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=shutil.ignore_patterns("__*"))
    shutil.copy(ROOT / "tests/public_surface.txt", folder / "surface.txt")


if __name__ == "__main__":
    freezers = {"files": freeze_files, "programs": freeze_programs}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=freezers)
    parser.add_argument("version", nargs="?", default=tsckpt.__version__)
    arguments = parser.parse_args()
    freezers[arguments.what](arguments.version)
