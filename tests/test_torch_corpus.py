"""Real PyTorch checkpoints from public projects, kept outside this repository."""

import hashlib
import json
import os
from pathlib import Path

import pytest

import tsckpt
from tests.states import exactly
from tsckpt import tools

CORPUS = Path(os.environ.get("TSCKPT_TORCH_CORPUS", "")).absolute()
HAS_CORPUS = "TSCKPT_TORCH_CORPUS" in os.environ
CASES = json.loads((CORPUS / "expected.json").read_text()) if HAS_CORPUS else []

pytestmark = [
    pytest.mark.skipif(not HAS_CORPUS, reason="TSCKPT_TORCH_CORPUS names no folder of checkpoints"),
    pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"]),
]


def described(path):
    return {
        name: {
            "dtype": array.dtype.name,
            "shape": list(array.shape),
            "sha256": hashlib.sha256(array.tobytes()).hexdigest(),
        }
        for name, array in tsckpt.load(path).items()
    }


def test_matches_by_file_and_by_folder(case):
    for path in CORPUS / case["open"], CORPUS / case["name"]:
        assert described(path) == case["tensors"]
        verdict = tools.verify(path)
        assert (verdict.ok, verdict.format) == (
            True,
            "dcp" if case["format"] == "dcp" else "pytorch",
        )


def test_survives_conversion(case, path):
    assert tools.convert(original := CORPUS / case["open"], path).notes == []
    assert described(path) == case["tensors"]
    assert exactly(tsckpt.load(path, nested=True)) == exactly(tsckpt.load(original, nested=True))


def test_stripping_leaves_no_optimizer(case, path):
    done = tools.convert(CORPUS / case["open"], path, strip_optimizer=True)
    assert set(done.dropped) == {name for name in case["tensors"] if name.startswith("optimizer")}
    assert "param_groups" not in repr(tsckpt.load(path, nested=True))
