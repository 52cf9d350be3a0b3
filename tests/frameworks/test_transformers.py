"""Real transformers, and distilgpt2, which this downloads from the Hugging Face hub."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import transformers

import tsckpt
from tests.frameworks.support import JOBS, assert_equal, run_job
from tsckpt import tools


@pytest.mark.download
def test_distilgpt2_resumes_exactly_in_a_new_process_from_files_as_small_as_pytorchs(tmp_path):
    uninterrupted, resumed = (run_job("distilgpt2.py", tmp_path).splitlines() for _ in range(2))
    assert [uninterrupted[0], resumed[0]] == ["starting at step 0", "starting at step 2"]
    assert resumed[1] == uninterrupted[1]
    with tsckpt.open(tmp_path / "run") as checkpoint:
        assert checkpoint["model/lm_head.weight"].dtype_name == "bfloat16"
        size = sum(map(os.path.getsize, checkpoint.files))
    assert size == pytest.approx(os.path.getsize(tmp_path / "state.pt"), rel=0.01)
    shutil.rmtree(tmp_path)


@pytest.mark.download
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_distilgpt2_goes_to_v2_and_to_three_shards_with_the_same_logits(tmp_path, file):
    load = transformers.AutoModelForCausalLM.from_pretrained
    original, tokens = load("distilbert/distilgpt2"), torch.tensor([[15496, 11, 995]])
    if file.endswith(".bin"):
        torch.save(original.state_dict(), source := tmp_path / file)
    else:  # the cache names it by its hash
        source = os.path.realpath(transformers.utils.cached_file("distilbert/distilgpt2", file))
    tools.convert(source, tmp_path / "v2/model")
    limit = 170_000_000 if file.endswith(".bin") else 160_000_000
    tools.convert(tmp_path / "v2", tmp_path / "out/model.safetensors", max_shard_bytes=limit)
    original.config.save_pretrained(tmp_path / "out")
    shards = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(shards.values())) == 3
    assert_equal(load(tmp_path / "out")(tokens).logits, original(tokens).logits)
    shutil.rmtree(tmp_path)


def test_transformers_4_converts_bert_in_an_environment_without_tensorflow(tf, tmp_path):
    (packages := tmp_path / "packages").mkdir()
    older = Path(sys.prefix, "transformers-4")
    taken = tuple({path.name.split("-")[0] for path in older.iterdir()})
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name.split("-")[0] not in taken and not path.name.startswith(
            ("tensorflow", "keras")
        ):
            (packages / path.name).symlink_to(path)
    paths = os.pathsep.join(map(str, [older, packages, Path(tsckpt.__file__).parents[1]]))
    weights = bert_weights()
    tf.raw_ops.SaveV2(
        prefix=str(prefix := tmp_path / "bert_model.ckpt"),
        tensor_names=list(weights),
        shape_and_slices=[""] * len(weights),
        tensors=list(weights.values()),
    )

    def run(*words):
        command = [sys.executable, "-S", *words, JOBS / "bert.py", prefix, tmp_path / "bert.pt"]
        environment = os.environ | {"PYTHONPATH": paths}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert "No module named 'tensorflow'" in run().stderr
    done = run("-m", "tsckpt.compat")
    assert (done.returncode, done.stdout) == (0, "4\n"), done.stderr
    renames = {"^bert/": "", "layer_0": "layer/0", "/(kernel|gamma)$": "/weight", "/beta$": "/bias"}
    renames |= {"_embeddings$": "_embeddings/weight", "/": "."}
    difference = tools.diff(
        prefix, tmp_path / "bert.pt", rename=renames, transpose="*/kernel", exclude="global_step"
    )
    assert difference.same and difference.unchanged_count == len(weights) - 1


def bert_weights(width=8, inner=12):
    """Under the names of Google's release."""
    layer = "encoder/layer_0"
    shapes = {
        f"embeddings/{kind}_embeddings": (16, width) for kind in ("word", "position", "token_type")
    }
    for norm in "embeddings", f"{layer}/attention/output", f"{layer}/output":
        shapes |= {f"{norm}/LayerNorm/{name}": (width,) for name in ("gamma", "beta")}
    dense = {f"{layer}/attention/self/{name}": (width, width) for name in ("query", "key", "value")}
    dense |= {f"{layer}/attention/output/dense": (width, width), "pooler/dense": (width, width)}
    dense |= {
        f"{layer}/intermediate/dense": (width, inner),
        f"{layer}/output/dense": (inner, width),
    }
    for name, shape in dense.items():
        shapes |= {f"{name}/kernel": shape, f"{name}/bias": shape[1:]}
    return {f"bert/{name}": torch.rand(shape).numpy() for name, shape in shapes.items()} | {
        "global_step": 9
    }
