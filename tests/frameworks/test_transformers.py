"""A real model, which this downloads from the Hugging Face hub."""

import os
import shutil

import pytest

import tsckpt
from tests.frameworks.support import run_job


def test_distilgpt2_resumes_exactly_in_a_new_process_from_files_as_small_as_pytorchs(tmp_path):
    uninterrupted, resumed = (run_job("distilgpt2.py", tmp_path).splitlines() for _ in range(2))
    assert [uninterrupted[0], resumed[0]] == ["starting at step 0", "starting at step 2"]
    assert resumed[1] == uninterrupted[1]
    with tsckpt.open(tmp_path / "run") as checkpoint:
        assert checkpoint["model/lm_head.weight"].dtype_name == "bfloat16"
        size = sum(map(os.path.getsize, checkpoint.files))
    assert size == pytest.approx(os.path.getsize(tmp_path / "state.pt"), rel=0.01)
    shutil.rmtree(tmp_path)
