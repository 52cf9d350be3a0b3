"""What DeepSpeed, Orbax and the ranks of PyTorch jobs saved, read without any of them.

The modules in tests/frameworks wrote the samples, and beside each what its own framework reads.
"""

import importlib.util
import json
import os
import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tsckpt
from tests.states import exactly, orbax_sample
from tests.support import FIXTURES, assert_same, flip_byte, run_python
from tsckpt import errors, tools

KINDS = {"deepspeed": "deepspeed", "rank_files": "pytorch", "orbax": "orbax"}
NEEDS_TENSORSTORE = pytest.mark.skipif(
    not importlib.util.find_spec("tensorstore"), reason="TensorStore is not installed"
)
SAMPLES = [
    pytest.param(f"{kind}/{path.name}", marks=[NEEDS_TENSORSTORE] * (kind == "orbax"))
    for kind in KINDS
    for path in sorted((FIXTURES / kind).iterdir())
    if path.is_dir()
]
OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
RANK = "model_world_size_4_rank_{}.pt"

pytestmark = pytest.mark.filterwarnings("ignore:.*ranks saved different values")


@pytest.fixture
def copy(tmp_path):
    return lambda name: Path(shutil.copytree(FIXTURES / name, tmp_path / "run"))


def expected_of(name):
    if name.startswith("orbax"):
        state = orbax_sample()
        return {"params/w": state["params"]["w"], "layers/2/a.b": state["layers"][2]["a.b"]}
    return tsckpt.load(FIXTURES / f"{name}.safetensors")


def edit_pickle(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            assert old in data or not name.endswith("data.pkl")
            archive.writestr(name, data.replace(old, new) if name.endswith("data.pkl") else data)


@pytest.mark.parametrize("name", SAMPLES)
def test_it_reads_and_converts_bit_for_bit(name, tmp_path):
    expected = expected_of(name)
    with tsckpt.open(FIXTURES / name) as checkpoint:
        assert (checkpoint.format, checkpoint.verify()) == (KINDS[name.partition("/")[0]], [])
        again = pickle.loads(pickle.dumps(checkpoint))
    assert_same({key: again[key].read() for key in expected}, expected)
    for out in "model", "model.safetensors":
        tools.convert(FIXTURES / name, tmp_path / out, keep_text=True)
        assert_same(tsckpt.load(tmp_path / out, list(expected)), expected)
        assert tools.diff(FIXTURES / name, tmp_path / out).same


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=30)
@given(data=st.data())
def test_any_part_of_a_tensor(name, data):
    key, array = data.draw(st.sampled_from(list(expected_of(name).items())))
    index = data.draw(basic_indices(array.shape))
    with tsckpt.open(FIXTURES / name) as checkpoint:
        assert_same(np.asarray(checkpoint[key][index]), np.asarray(array[index]))


@pytest.mark.parametrize("name", SAMPLES)
def test_no_framework_is_imported(name):
    script = "import sys, tsckpt; tsckpt.load(sys.argv[1], nested=True); print(*sys.modules)"
    imported = set(run_python(script, FIXTURES / name).split())
    assert "tsckpt" in imported and not imported & {"torch", "deepspeed", "jax", "orbax"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_that_is_missing_or_cut_off_is_named(name, copy):
    folder, named = copy(name), 0
    whole = exactly(tsckpt.load(folder, nested=True))
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        data = file.read_bytes()
        for size in None, 0, 10, len(data) // 2, len(data) - 1:
            file.unlink() if size is None else file.write_bytes(data[: max(size, 0)])
            try:
                found = exactly(tsckpt.load(folder, nested=True))
            except errors.CheckpointError as error:
                named += 1
                is_ambiguous = (file.name, size) == ("latest", None)  # between two steps
                assert is_ambiguous or (error.path == str(file) and not tools.verify(folder).ok)
            else:  # only some files of Orbax's, and DeepSpeed's earlier step, are not needed
                assert found == whole
                assert "global_step2" not in str(file) and not name.startswith("rank_files")
            file.write_bytes(data)
    assert named >= 15


@pytest.mark.parametrize("name", ["deepspeed/stage3-on-2", "rank_files/layouts-2.13"])
def test_it_is_copied_to_a_store_and_read_there(name):
    fs = pytest.importorskip("fsspec").filesystem("memory")
    try:
        assert tools.diff(FIXTURES / name, tools.cp(FIXTURES / name, "memory://copy/").path).same
    finally:
        fs.rm("/copy", recursive=True)


class TestDeepSpeed:
    def test_paths(self, copy):
        run, expected = copy("deepspeed/stage2-on-2"), expected_of("deepspeed/stage2-on-2")
        (run / "latest").write_bytes(b"global_step2\r\n")
        for name in "scheduler.pt", "rng_state_0.pth":  # as a Trainer leaves them
            shutil.copy(FIXTURES / "pytorch/zip.pt", run / name)
        for path in run, run / "global_step2", run / "global_step2/*.pt":
            assert_same(tsckpt.load(path, list(expected)), expected)
        assert not tools.diff(run, run / "global_step1").same
        assert "module/gain" in tsckpt.open(run / "global_step2/mp_rank_00_model_states.pt")
        assert [one.format for one in tools.verify(run).checkpoints].count("deepspeed") == 2
        shutil.copy(FIXTURES / "pytorch/zip.pt", run / "pytorch_model.bin")
        assert tsckpt.open(run).path == str(run / "pytorch_model.bin")

    def test_a_run_beside_other_files(self, copy):
        run = copy("deepspeed/stage3-on-2")
        shutil.copy(FIXTURES / "pytorch/zip.pt", run / "scheduler.pt")
        (run / "zero_to_fp32.py").touch()
        (run / "latest").unlink()
        assert tsckpt.open(run).format == "deepspeed"
        (run / "latest").write_text("epoch 1/step")
        with pytest.raises(errors.NotFoundError, match="latest: this file names the step 'epoch"):
            tsckpt.open(run)
        assert not tools.verify(run).ok
        os.renames(run / "global_step2", step := run / "epoch 1/step")
        shutil.copy(step / OPTIMIZER.format(0), step / f"old_{OPTIMIZER.format(0)}")
        assert tsckpt.open(run).format == "deepspeed"
        (run / "scheduler.pt").rename(run / "best.pt")
        with pytest.raises(errors.InvalidArgumentError, match="2 checkpoints could be meant"):
            tsckpt.open(run)
        (run / "best.pt").rename(run / "model.pt")
        assert tsckpt.open(run).format == "pytorch"

    def test_a_copy_does_not_mix_with_another_checkpoint(self, copy):
        step = copy("deepspeed/stage3-on-2") / "global_step2"
        with pytest.raises(errors.InvalidArgumentError, match="would mix with"):
            tools.cp(FIXTURES / "deepspeed/stage2-on-2", step, force=True)
        assert tools.diff(step, FIXTURES / "deepspeed/stage3-on-2").same

    def test_ties_are_kept(self, path):
        tools.convert(FIXTURES / "deepspeed/stage3-on-2", path)
        ties = tsckpt.open(path)._reader.ties()
        assert {frozenset(pair) for pair in ties.items()} == {
            frozenset(["embedding.weight", "head.weight"]),
            *(frozenset([f"conv.{end}", f"again.{end}"]) for end in ("weight", "bias")),
        }

    def test_a_changed_byte_is_found(self, copy):
        file = copy("deepspeed/stage3-on-2") / "global_step2" / OPTIMIZER.format(1)
        last = expected_of("deepspeed/stage3-on-2")["embedding.weight"][-1]
        flip_byte(file, file.read_bytes().index(last.tobytes()))
        with pytest.raises(errors.DataLossError, match="fails its checksum") as raised:
            tsckpt.load(file.parent, "embedding.weight")
        assert raised.value.path == str(file)

    @pytest.mark.parametrize(
        ("source", "rank", "cause"),
        [
            ("stage2-on-2/global_step1/" + OPTIMIZER.format(1), 1, "from another save"),
            ("stage2-bf16-on-3/global_step2/bf16_" + OPTIMIZER.format(1), 1, "from another save"),
            ("stage2-on-2/global_step2/" + OPTIMIZER.format(1), 2, "left from another save"),
        ],
    )
    def test_the_files_of_two_saves_are_not_mixed(self, copy, source, rank, cause):
        step = copy("deepspeed/stage2-on-2") / "global_step2"
        shutil.copy(FIXTURES / "deepspeed" / source, file := step / OPTIMIZER.format(rank))
        with pytest.raises(errors.DataLossError, match=cause) as raised:
            tsckpt.open(step)
        assert raised.value.path == str(file)

    @pytest.mark.parametrize(
        ("name", "feature"),
        [
            ("mp_rank_01_model_states.pt", "tensor"),
            ("layer_01-model_00-model_states.pt", "pipeline"),
            ("expp_rank_0_mp_rank_00_optim_states.pt", "expert"),
        ],
    )
    def test_other_parallelism_is_refused_by_its_files(self, copy, name, feature):
        step = copy("deepspeed/stage1-on-2") / "global_step2"
        shutil.copy(step / "mp_rank_00_model_states.pt", step / name)
        with pytest.raises(errors.UnimplementedError, match=f"with {feature} parallelism"):
            tsckpt.open(step)

    @pytest.mark.parametrize(
        ("key", "feature"), [(b"tp_degree", "tensor"), (b"pp_degree", "pipeline")]
    )
    def test_and_also_without_them(self, copy, key, feature):
        file = copy("deepspeed/stage1-on-2") / "global_step2/mp_rank_00_model_states.pt"
        at = (data := file.read_bytes()).index(key)
        entry = data[at : data.index(b"K\1", at)]
        edit_pickle(file, entry + b"K\1", entry + b"K\2")
        with pytest.raises(errors.UnimplementedError, match=f"with {feature} parallelism"):
            tsckpt.open(file.parent)


class TestRankFiles:
    @pytest.mark.parametrize("name", ["{}.pt", "shard-{:05}-of-00004.ckpt", "rank{}/state"])
    def test_any_numbered_names(self, copy, name):
        folder = copy("rank_files/layouts-2.13")
        for rank in range(4):
            (folder / name.format(rank)).parent.mkdir(exist_ok=True)
            (folder / RANK.format(rank)).rename(folder / name.format(rank))
        path = folder / "*/state" if "/" in name else folder
        assert_same(tsckpt.load(path), expected_of("rank_files/layouts-2.13"))
        assert len(tsckpt.open(path)["grid"].slices) == 4
        (folder / name.format(2)).unlink()
        with pytest.raises(errors.NotFoundError, match="the file of rank 2 is missing") as raised:
            tsckpt.open(path)
        assert raised.value.path == str(folder / name.format(2))

    def test_a_folder_means_the_model_and_a_pattern_the_optimizer(self, copy):
        folder = copy("rank_files/layouts-2.13")
        for rank in range(4):
            other = FIXTURES / "rank_files/fsdp-2.13" / RANK.format(rank)
            shutil.copy(other, folder / f"optim_world_size_4_rank_{rank}.pt")
            shutil.copy(FIXTURES / "pytorch/zip.pt", folder / f"extra_state_rank_{rank}.pt")
        assert "grid" in tsckpt.open(folder)
        assert "optimizer/state/0/exp_avg" in tsckpt.open(folder / "optim_*")
        assert len(tools.verify(folder).checkpoints) == 6

    def test_names_that_differ_beyond_the_rank_are_of_two_saves(self, copy):
        folder = copy("rank_files/layouts-2.13")
        for rank in range(4):
            (folder / RANK.format(rank)).rename(folder / f"dp{rank // 2}_tp{rank % 2}.pt")
        assert "grid" in tsckpt.open(folder)
        for rank, file in enumerate(sorted(folder.iterdir())):
            file.rename(folder / f"model_{100 + rank // 3}_{rank}.pt")
        with pytest.raises(errors.DataLossError, match="another number in their names"):
            tsckpt.open(folder)

    def test_one_file_gives_only_what_it_has_whole(self):
        file = FIXTURES / "rank_files/layouts-2.13" / RANK.format(1)
        assert_same(
            tsckpt.load(file, "copies")["copies"], expected_of("rank_files/layouts-2.13")["copies"]
        )
        with pytest.raises(errors.UnimplementedError, match="rank 0 has a shard of it; open"):
            tsckpt.load(file, "rows")

    def test_a_value_that_differs_between_ranks_is_warned_of(self):
        folder = FIXTURES / "rank_files/fsdp-2.13"
        with pytest.warns(RuntimeWarning, match="different values for 'model/1.running_mean'"):
            tsckpt.load(folder, "model")
        assert "different values" in tools.ls(folder).notes[0]

    def test_the_files_of_two_saves_are_not_mixed(self, copy):
        file = (folder := copy("rank_files/fsdp-2.13")) / RANK.format(3)
        edit_pickle(file, b"K\1u.", b"K\2u.")
        with pytest.raises(errors.DataLossError, match="differ in 'step'"):
            tsckpt.open(folder)
        shutil.copy(folder / RANK.format(0), file)
        with pytest.raises(errors.InvalidArgumentError, match="both of rank 0"):
            tsckpt.open(folder)


@NEEDS_TENSORSTORE
class TestOrbax:
    @pytest.mark.parametrize("layout", ["ocdbt-zarr2", "plain-zarr3"])
    def test_the_tree_by_its_folder_a_file_or_its_run(self, tmp_path, layout):
        for step in "checkpoint_9", "checkpoint_10":
            shutil.copytree(FIXTURES / "orbax" / layout, tree := tmp_path / step / "default")
        for path in tmp_path, tree.parent, tree, tree / "_METADATA":
            assert exactly(tsckpt.load(path, nested=True)) == exactly(orbax_sample())
        assert tsckpt.open(tmp_path).path == str(tree.parent)

    def test_other_folders_are_no_items_and_an_empty_step_is_named(self, tmp_path):
        shutil.copytree(FIXTURES / "orbax/plain-zarr2", tmp_path / "1/default")
        tools.convert(tmp_path, tmp_path / "1/export/model.safetensors")
        assert "params/w" in tsckpt.open(tmp_path)
        (tmp_path / "2").mkdir()
        with pytest.raises(errors.NotFoundError, match="2: this step of Orbax's has no item"):
            tsckpt.open(tmp_path)

    def test_an_unfinished_save_is_refused(self, copy):
        (file := copy("orbax/plain-zarr2") / "_CHECKPOINT_METADATA").write_text(
            '{"commit_timestamp_nsecs": null}'
        )
        (file.parent / "commit_success.txt").unlink()
        with pytest.raises(errors.DataLossError, match="did not finish"):
            tsckpt.open(file.parent)

    @pytest.mark.filterwarnings("error")
    def test_values_in_messagepack_are_refused(self, copy):
        file = copy("orbax/plain-zarr2") / "_METADATA"
        (file.parent / "checkpoint").write_bytes(b"\x81\xa1w")
        assert "step" in tsckpt.open(file.parent) and tools.verify(file.parent).ok
        file.write_text(file.read_text().replace('deserialize": false', 'deserialize": true', 1))
        with pytest.raises(errors.UnimplementedError, match="values in MessagePack"):
            tsckpt.open(file.parent)

    def test_a_key_cannot_lead_out_of_the_folder(self, copy):
        file = copy("orbax/plain-zarr2") / "_METADATA"
        file.write_text(file.read_text().replace('"key": "step"', '"key": "../run/step"'))
        with pytest.raises(errors.DataLossError, match="Invalid key"):
            tsckpt.open(file.parent)

    @pytest.mark.parametrize("field", ["shape", "chunks"])
    def test_a_size_that_the_files_cannot_hold_is_refused(self, copy, field):
        file = copy("orbax/plain-zarr2") / "params.w/.zarray"
        file.write_text(json.dumps(json.loads(file.read_text()) | {field: [2**20, 2**20]}))
        with pytest.raises(errors.DataLossError, match="more elements than its files could hold"):
            tsckpt.load(file.parents[1])

    @pytest.mark.posix
    def test_a_save_over_an_open_checkpoint_is_not_mixed_in(self, copy):
        checkpoint = tsckpt.open(folder := copy("orbax/plain-zarr2"))
        os.replace(shutil.copy(folder / "_METADATA", folder / "new"), folder / "_METADATA")
        with pytest.raises(errors.NotFoundError, match="replaced"):
            checkpoint["params/w"].read()

    @pytest.mark.posix
    def test_a_forked_process_gets_an_error_where_tensorstore_would_abort(self):
        script = """
import os, sys, tsckpt
tensor = tsckpt.open(sys.argv[1])["params/w"]
if not os.fork():
    try:
        tensor.read()
    except NotImplementedError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
        assert "after a fork" in run_python(script, FIXTURES / "orbax/ocdbt-zarr2")


def test_orbax_without_tensorstore_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(errors.UnimplementedError, match="needs the extra 'orbax'"):
        tsckpt.open(FIXTURES / "orbax/ocdbt-zarr2")
