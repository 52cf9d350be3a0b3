"""Checkpoints that the real DeepSpeed saved. Running this module writes the stored samples."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import tsckpt
from tests.frameworks.support import assert_equal, torchrun
from tests.support import FIXTURES
from tsckpt import errors, tools

STAGES = ["stage1", "stage2", "stage3"]
RUNS = [*STAGES, *(f"{stage}-bf16" for stage in STAGES), "accumulating-bf16"]


@pytest.fixture(scope="module", params=[2, 3])
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    return folder, torchrun("zero.py", "runs", folder, request.param)[0]


@pytest.mark.parametrize("name", RUNS)
def test_it_gives_what_zero_to_fp32_gives_and_the_rest_of_the_module(job, name):
    folder, found = job
    loaded, module, joined = tsckpt.torch.load(folder / name), *found[name].values()
    assert_equal({key: loaded[key] for key in joined}, dict(joined))
    assert len(joined) >= 11 or name not in RUNS[:6]
    assert loaded.keys() == module.keys()
    assert_equal({key: loaded[key].to(one.dtype) for key, one in module.items()}, module)
    assert loaded["conv.weight"].dtype == loaded["norm.running_var"].dtype == torch.float32
    assert tools.verify(folder / name).ok


def test_a_model_fine_tunes_from_it(job):
    folder, found = job
    head = tsckpt.load(folder / "stage3", into={"head": torch.nn.Linear(5, 11)})["head"]
    assert_equal(head.weight.data, found["stage3"]["joined"]["embedding.weight"])


def test_expert_parallelism_is_refused_but_its_files_are_verified(job):
    with pytest.raises(errors.UnimplementedError, match="with expert parallelism"):
        tsckpt.open(job[0] / "experts")
    verdict = tools.verify(job[0] / "experts")
    assert verdict.ok and len(verdict.checkpoints) == len(list(job[0].glob("experts/*/*.pt")))


if __name__ == "__main__":
    for size in 2, 3:
        with tempfile.TemporaryDirectory() as work:
            (runs,) = torchrun("zero.py", "runs", Path(work), size)
            for name in STAGES if size == 2 else [f"{stage}-bf16" for stage in STAGES]:
                sample = FIXTURES / "deepspeed" / f"{name}-on-{size}"
                shutil.copytree(Path(work, name), sample, ignore=shutil.ignore_patterns("*.py"))
                if name != "stage2":  # which keeps an earlier step, to mix the files of two saves
                    shutil.rmtree(sample / "global_step1")
                save_file(runs[name]["joined"], f"{sample}.safetensors")
