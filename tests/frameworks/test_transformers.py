"""Real transformers, and distilgpt2, which this downloads from the Hugging Face hub."""

import copy
import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torchdata.stateful_dataloader import StatefulDataLoader

import tsckpt
from tests.api.test_adapting import suggested
from tests.frameworks.support import JOBS, assert_equal, run_job, torchrun
from tests.test_examples import EXAMPLES, command, run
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


ADAPT = {
    "rename": [(r"^transformer\.", "body.")],
    "exclude": ["head.*", "*.attn.bias"],  # the second are masks that transformers has dropped
    "resize": "*.wte.weight",
    "cast": True,
}


def weights():
    return transformers.utils.cached_file("distilbert/distilgpt2", "model.safetensors")


def classifier(words):
    config = transformers.AutoConfig.from_pretrained("distilbert/distilgpt2", vocab_size=words)
    model = torch.nn.Module()
    model.body, model.head = transformers.GPT2Model(config), torch.nn.Linear(768, 3)
    return model.bfloat16()


def assert_is_distilgpt2(state, before):
    """With the head, and any further words, as they were before."""
    stored = safetensors.torch.load_file(weights())
    for name, tensor in state.items():
        expected = before[name].clone()
        if name.startswith("body."):
            own = stored[name.replace("body.", "transformer.")]
            expected[: len(own)] = own
        assert_equal(tensor, expected.bfloat16())


@pytest.mark.download
def test_distilgpt2_loads_into_bfloat16_with_more_words_and_a_new_head():
    before = copy.deepcopy((model := classifier(words=50_300)).state_dict())
    tsckpt.load(weights(), into=model, **ADAPT)
    assert_is_distilgpt2(model.state_dict(), before)


@pytest.mark.download
def test_distilgpt2_loads_under_fsdp2_and_trains(tmp_path):
    first, second = torchrun("runs.py", "distilgpt2", tmp_path, 2)
    assert first == second and math.isfinite(first[0]) and not first[1]


@pytest.mark.download
def test_distilgpt2_loads_into_bfloat16_on_meta_with_the_suggested_arguments():
    load = transformers.AutoModelForCausalLM.from_pretrained
    expected = load("distilbert/distilgpt2", dtype=torch.bfloat16)
    with torch.device("meta"):
        model = type(expected)(expected.config).bfloat16().eval()
    with pytest.raises(tsckpt.errors.MismatchError) as raised:
        tsckpt.load(weights(), into=model)
    options = suggested(raised.value)
    assert options == {"exclude": ["transformer.h.*.attn.bias"], "cast": True, "device": "cpu"}
    tsckpt.load(weights(), into=model, **options)
    assert model.lm_head.weight is model.transformer.wte.weight
    tokens = torch.tensor([[15496, 11, 995]])
    assert_equal(model(tokens).logits, expected(tokens).logits)


@pytest.mark.download
def test_the_lora_example_ends_the_same_after_sigterm_at_random_moments(tmp_path):
    name, rng, stops = "finetune_lora.py", random.Random(0), []
    lines = (EXAMPLES / name).read_text().splitlines()
    assert len([line for line in lines if re.search("manager|^state|^options", line)]) <= 8
    expected = run(name, calm := tmp_path / "calm")[-1]
    for _ in range(3):
        with subprocess.Popen(command(name, tmp_path / "rough"), stdout=subprocess.PIPE) as process:
            assert int(process.stdout.readline().split()[-1]) == (stops or [0])[-1]
            time.sleep(rng.uniform(0, 0.8))
            process.terminate()
        stops.append(tsckpt.CheckpointManager(tmp_path / "rough").latest_step())
    assert any(step % 10 for step in stops)
    assert run(name, tmp_path / "rough")[-1] == expected
    assert tools.diff(calm, tmp_path / "rough").same
    assert max(os.stat(path).st_nlink for path in tsckpt.open(calm).files) > 1
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_restoring_the_generators_after_iter_resumes_a_shuffled_loader_exactly(tmp_path, stop):
    def train(folder, last):
        torch.manual_seed(0)
        loader = StatefulDataLoader(range(6), 2, shuffle=True)
        state = {"loader": loader, "rng": tsckpt.torch.RNG(), "seen": []}
        if (manager := tsckpt.CheckpointManager(folder)).steps():
            manager.restore(into=state)
        batches = iter(loader)
        if manager.restored_step is not None:
            manager.restore(manager.restored_step, into={"rng": state["rng"]})
        while len(state["seen"]) < last:
            if (batch := next(batches, None)) is None:
                batch = next(batches := iter(loader))
            state["seen"].append((batch + torch.rand(2)).tolist())
        manager.save(last, state)
        return state["seen"]

    train(tmp_path / "rough", stop)
    assert train(tmp_path / "rough", 10) == train(tmp_path / "calm", 10)


def paths_with_transformers_4(tmp_path):
    """A PYTHONPATH for `python -S`, with no TensorFlow."""
    (packages := tmp_path / "packages").mkdir()
    older = Path(sys.prefix, "transformers-4")
    taken = tuple({path.name.split("-")[0] for path in older.iterdir()})
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.name.split("-")[0] not in taken and not path.name.startswith(
            ("tensorflow", "keras")
        ):
            (packages / path.name).symlink_to(path)
    return os.pathsep.join(map(str, [older, packages, Path(tsckpt.__file__).parents[1]]))


def test_the_trainer_of_transformers_4(tmp_path):
    chosen = "stock_ones or goes_on or flipped or by_the_stock or last_step or lacks or on_save"
    command = [sys.executable, "-S", "-m", "pytest", "--noconftest", "-qx", "-k", chosen]
    command += [f"--basetemp={tmp_path / 'tests'}", JOBS.parent / "test_trainer.py"]
    environment = os.environ | {"PYTHONPATH": paths_with_transformers_4(tmp_path)}
    subprocess.run(command, env=environment, timeout=300, check=True)


def test_transformers_4_converts_bert_in_an_environment_without_tensorflow(tf, tmp_path):
    paths = paths_with_transformers_4(tmp_path)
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
