"""The PyTorch and Flax examples of each release still run, and resume where they ended."""

import re
import subprocess
import sys

import pytest

from tests.release.test_programs import FRAMEWORK_EXAMPLES, LORA_EXAMPLE, ROOT, examples


@pytest.mark.parametrize("example", examples(FRAMEWORK_EXAMPLES))
def test_examples(example, tmp_path):
    command = [sys.executable, example, tmp_path / "run"]
    first, second = (subprocess.check_output(command, text=True).splitlines() for _ in range(2))
    assert first[0] == "starting at step 0"
    assert re.fullmatch(r"final loss 0\.\d+", first[-1])
    assert second == ["starting at step 1000", first[-1]]


@pytest.mark.download
def test_the_lora_example(tmp_path):
    """test_transformers.py runs today's, so only those that differ from it are run here."""
    released = {param.values[0].read_text() for param in examples([LORA_EXAMPLE])}
    assert released
    for number, text in enumerate(released - {(ROOT / "examples" / LORA_EXAMPLE).read_text()}):
        subprocess.run([sys.executable, "-c", text, tmp_path / str(number)], check=True)
