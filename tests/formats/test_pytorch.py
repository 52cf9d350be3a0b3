"""Reading `torch.save` files without PyTorch. tests/frameworks compares with PyTorch itself."""

import json
import os
import pickle
import shutil
import struct
import sys
import zipfile

import numpy as np
import pytest

import tsckpt
from tests import forge
from tests.safety.pickles import HOSTILE_PICKLES
from tests.states import exactly, pytorch_sample
from tests.support import FIXTURES, assert_same, flip_byte, run_python, through_python
from tsckpt import errors, tools
from tsckpt._storage.local.filesystem import LocalFile

SAMPLES = FIXTURES / "pytorch"
STATE = pytorch_sample()
CALLS = []

pytestmark = pytest.mark.filterwarnings("ignore:.*NumPy arrays are plain values")


def must_not_be_called(*arguments):
    CALLS.append(arguments)


class Trap:
    def __reduce__(self):
        return must_not_be_called, ("now",)


def pickled(value):
    return pickle.dumps(value, 2)[2:-1]


def tensor(offset, shape, strides, count=6, key="0"):
    """Return the pickle opcodes for a view of a float32 storage."""
    storage = b"(" + pickled("storage") + b"ctorch\nFloatStorage\n"
    storage += pickled(key) + pickled("cuda:0") + pickled(count) + b"tQ"
    arguments = storage + b"".join(map(pickled, (offset, shape, strides)))
    return b"ctorch._utils\n_rebuild_tensor\n(" + arguments + b"tR"


def state_of(**values):
    return b"}(" + b"".join(pickled(key) + opcodes for key, opcodes in values.items()) + b"u."


SIX = {"0": np.arange(6, dtype=np.float32).tobytes()}
W = tensor(0, (6,), (1,))


@pytest.fixture(params=["zip.pt", "legacy.pt"])
def sample(request, tmp_path):
    return shutil.copy(SAMPLES / request.param, tmp_path / "model.pt")


def test_the_state_comes_back(sample):
    assert exactly(tsckpt.load(sample, nested=True)) == exactly(STATE)
    with tsckpt.open(sample.parent) as checkpoint:
        assert (checkpoint.format, len(checkpoint), checkpoint.verify()) == ("pytorch", 9, [])
        for name, array in STATE["model"].items():
            for index in np.s_[::-1], np.s_[..., 1::2], np.s_[1], [1, 0]:
                assert_same(checkpoint[f"model/{name}"][index], array[index])
        assert_same(checkpoint["model/row"].mmap(), STATE["model"]["row"])
        assert_same(pickle.loads(pickle.dumps(checkpoint))["model/w"], STATE["model"]["w"])


def test_no_framework_is_imported():
    script = """
import sys, tsckpt
for path in sys.argv[1:]:
    tsckpt.load(path, nested=True)
print(*sys.modules)
"""
    assert "torch" not in run_python(script, *SAMPLES.iterdir()).split()


def test_into_and_like_take_plain_values_too(sample):
    blank = {
        "model": {"w": np.zeros((4, 6), "f4")},
        "arrays": {"numbers": np.zeros(1)},
        "plain": [],
    }
    state = tsckpt.load(sample, into=blank)
    assert state["plain"] == STATE["plain"]
    assert_same(state["arrays"]["numbers"], STATE["arrays"]["numbers"])
    assert_same(blank["model"]["w"], STATE["model"]["w"])
    like = {"optimizer": {"state": {0: {"step": 0}}}}
    assert tsckpt.load(sample, like=like)["optimizer"]["state"] == STATE["optimizer"]["state"]


@pytest.mark.parametrize("suffix", ["", ".safetensors"])
def test_conversion_keeps_the_state(sample, path, suffix):
    done = tools.convert(sample, path + suffix, keep_text=True)
    assert exactly(tsckpt.load(path + suffix, nested=True)) == exactly(STATE)
    assert tools.diff(sample, path + suffix).same
    assert any("cannot tie" in note for note in done.notes) == bool(suffix)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.exhaustive
def test_any_changed_byte_or_truncation_gives_right_values_or_an_error(sample):
    """A legacy file has no checksums, so there the values may be wrong."""
    original, refused = sample.read_bytes(), 0
    for at in range(0, len(original), 3):
        for content in (
            original[:at],
            original[:at] + bytes([original[at] ^ 1]) + original[at + 1 :],
        ):
            sample.write_bytes(content)
            try:
                state = tsckpt.load(sample, nested=True)
            except errors.CheckpointError as error:
                refused += 1
                assert error.path == str(sample)
            else:
                assert len(content) == len(original)
                assert not original.startswith(b"PK") or exactly(state) == exactly(STATE)
    assert refused > len(original) // 3


def test_damage_to_a_storage_affects_only_its_views(path):
    shutil.copy(SAMPLES / "zip.pt", path)
    checkpoint = tsckpt.open(path)
    assert checkpoint.verify() == []
    flip_byte(path, (SAMPLES / "zip.pt").read_bytes().index(STATE["model"]["w"].tobytes()))
    assert {error.tensor for error in checkpoint.verify()} == {f"model/{n}" for n in STATE["model"]}
    for name in STATE["model"]:
        with pytest.raises(errors.DataLossError, match=f"'model/{name}' fails its checksum"):
            tsckpt.open(path)[f"model/{name}"][-1]
    assert_same(tsckpt.load(path, verify=False)["model/row"], STATE["model"]["row"])
    assert len(tools.convert(path, f"{path}2", salvage=True).written) == 4


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("order", ["little", "big"])
def test_an_archive_that_was_packed_again_or_written_on_another_processor(path, compression, order):
    units = {"0": 4, "1": 2, "2": 4, "3": 8, "4": 8}  # of each storage's numbers
    with zipfile.ZipFile(SAMPLES / "zip.pt") as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in sorted(old.namelist(), reverse=True):
            data = order.encode() if name.endswith("byteorder") else old.read(name)
            if (unit := units.get(name.removeprefix("zip/data/"))) and order == "big":
                data = np.frombuffer(data, f"u{unit}").byteswap().tobytes()
            new.writestr(name, data)
    for verify in True, False:
        assert exactly(tsckpt.load(path, nested=True, verify=verify)) == exactly(STATE)
    assert tools.verify(path).ok


def test_a_part_is_all_that_is_read_once_its_storage_is_checked(path, monkeypatch):
    table = np.arange(2**20, dtype=np.float32).reshape(1024, 1024)
    views = {f"row{i}": tensor(1024 * i, (1024,), (1,), table.size) for i in range(50)}
    forge.pytorch(
        path,
        state_of(**views, t=tensor(0, table.shape, (1, 1024), table.size)),
        {"0": table.tobytes()},
    )
    sizes, read = [], LocalFile.read_some
    through_python(monkeypatch)
    monkeypatch.setattr(LocalFile, "read_some", lambda *a: sizes.append(n := read(*a)) or n)
    assert_same(tsckpt.open(path, verify=False)["t"][:, 5], table[5])
    assert sum(sizes) < table.nbytes / 50
    assert_same(tsckpt.load(path, list(views))["row49"], table[49])
    assert sum(sizes) < 1.2 * table.nbytes


@pytest.mark.parametrize("protocol", range(1, pickle.HIGHEST_PROTOCOL + 1))
def test_nothing_that_a_pickle_names_is_called_or_imported(path, protocol):
    values = {
        "trap": pickle.dumps(Trap(), protocol)[:-1],
        "in_a_key": b"}" + pickled(Trap()) + b"K\1s",
        "old": b"(K\1i" + f"{__name__}\nmust_not_be_called\n".encode(),
        "module": b"cthis\ns\n",
    }
    forge.pytorch(path, state_of(w=W, **values), SIX)
    with pytest.warns(RuntimeWarning) as warned:
        state = tsckpt.load(path, nested=True)
    assert (CALLS, "this" in sys.modules) == ([], False)
    assert (state["trap"], state["in_a_key"], state["w"][5]) == (None, {"<key 0>": 1}, 5)
    assert "'trap' and 1 more: left out" in str(warned[0].message)
    assert "must_not_be_called" in tools.ls(path).notes[0]


def test_python_2s_strings_and_arrays(path):
    def string(data):
        return b"U" + bytes([len(data)]) + data

    dtype = b"cnumpy\ndtype\n" + string(b"f8") + b"K\0K\1\x87R(K\3" + string(b">") + b"tb"
    scalar = (
        b"cnumpy.core.multiarray\nscalar\n" + dtype + string(struct.pack(">d", -0.1)) + b"\x86R"
    )
    forge.pytorch(path, b"}(" + string("é".encode()) + scalar + b"u.")
    assert exactly(tsckpt.load(path, nested=True)) == exactly({"é": np.float64(-0.1)})


def test_names_that_collide_and_a_list_that_holds_itself(path):
    loop = b"]q\xffh\xffa"
    forge.pytorch(path, b"}(K\1" + W + pickled("1") + W + pickled("loop") + loop + b"u.", SIX)
    with pytest.warns(RuntimeWarning):
        state = tsckpt.load(path, nested=True)
    assert (list(state), state["loop"], len(tsckpt.open(path))) == ([1, "1", "loop"], [None], 2)


@pytest.mark.parametrize(
    ("opcodes", "cause"),
    [
        (tensor(1, (6,), (1,)), "needs 28 bytes of a storage that has 24"),
        (tensor(0, (2**40,), (1,)), "needs .* bytes"),
        (tensor(0, (2**40,), (0,)), "over the limit"),
        (tensor(5, (6,), (-1,)), "no whole number"),
        (tensor(0, (2, 3), (1,)), "differ in length"),
        (tensor(0, (2**62, 2**62), (0, 0)), "too large"),
        (tensor(0, (6,), (1,), key="9"), "storage '9', which is missing"),
        (b"ctorch._utils\n_rebuild_tensor_v2\n)R", "wrong arguments"),
        (b"ctorch._utils\n_rebuild_novelty\n)R", "needs torch._utils._rebuild_novelty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_tensor_spares_the_others(path, opcodes, cause):
    forge.pytorch(path, state_of(bad=opcodes, w=W), SIX)
    with pytest.raises(errors.CheckpointError, match=f"tensor 'bad' .*{cause}"):
        tsckpt.load(path)
    assert tsckpt.load(path, "w")["w"][5] == 5
    assert tools.convert(path, f"{path}2", salvage=True).dropped == ["bad"]


@pytest.mark.parametrize(("opcodes", "cause"), HOSTILE_PICKLES.values(), ids=HOSTILE_PICKLES)
def test_a_pickle_that_would_exhaust_the_machine_is_refused(path, opcodes, cause):
    forge.pytorch(path, opcodes)
    with pytest.raises(errors.DataLossError, match=cause):
        tsckpt.open(path)


def test_a_set_of_shards_by_its_index_its_folder_or_any_shard(tmp_path):
    shards = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
    forge.pytorch(tmp_path / shards["a"], state_of(a=W, b=tensor(0, (), ())), SIX)
    forge.pytorch(tmp_path / shards["b"], state_of(b=W), SIX)
    forge.pytorch(tmp_path / "training_args.bin", state_of())
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    for name in "", "pytorch_model.bin.index.json", "pytorch_model.bin", "pytorch_*", shards["b"]:
        for nested in False, True:
            loaded = tsckpt.load(tmp_path / name, nested=nested)
            assert_same(loaded, dict.fromkeys("ab", np.arange(6, dtype=np.float32)))
    (tmp_path / shards["b"]).unlink()
    assert tools.verify(tmp_path).damaged == ["b"]


def test_a_folder_means_its_model(tmp_path):
    for name in "optimizer.pt", "epoch-1-of-2.bin":
        forge.pytorch(tmp_path / name, state_of(other=W), SIX)
    with pytest.raises(errors.InvalidArgumentError, match="2 checkpoints could be meant"):
        tsckpt.open(tmp_path)
    assert list(tsckpt.load(tmp_path / "epoch-1-of-2.bin")) == ["other"]
    forge.pytorch(tmp_path / "pytorch_model.bin", state_of(w=W), SIX)
    assert list(tsckpt.open(tmp_path)) == ["w"]
    tsckpt.save(tmp_path / "model.safetensors", {"w": 1})
    assert tsckpt.open(tmp_path).format == "safetensors"


@pytest.mark.parametrize("name", ["zip.pt", "legacy.pt", "dcp"])
def test_on_a_store(name):
    fs = pytest.importorskip("fsspec").filesystem("memory")
    fs.put(str(SAMPLES / name), f"/samples/{name}", recursive=True)
    try:
        assert tools.diff(SAMPLES / name, f"memory://samples/{name}").same
    finally:
        fs.rm("/samples", recursive=True)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "empty"), (b"version https://git-lfs.github.com/spec/v1", "LFS")]
)
def test_no_other_file_stands_in_for_a_failed_download(tmp_path, content, cause):
    forge.pytorch(tmp_path / "training_args.bin", state_of())
    with pytest.raises(errors.NotFoundError, match="no checkpoint"):
        tsckpt.open(tmp_path)
    forge.pytorch(tmp_path / "optimizer.pt", state_of(w=W), SIX)
    (tmp_path / "pytorch_model.bin").write_bytes(content)
    with pytest.raises(errors.DataLossError, match=f"pytorch_model.bin: .*{cause}"):
        tsckpt.open(tmp_path)


def test_a_file_that_our_own_checkpoint_hides_is_named(tmp_path):
    tsckpt.save(file := tmp_path / "m.pt", {"ours": 1})
    forge.pytorch(file, state_of(w=W), SIX)
    os.utime(file, (0, 0))
    with pytest.warns(RuntimeWarning, match=r"m\.pt\.index, and not the other checkpoint"):
        assert list(tsckpt.load(file)) == ["ours"]
    os.utime(file, (2**32, 2**32))
    with pytest.raises(errors.InvalidArgumentError, match=r"m\.pt: this file is newer"):
        tsckpt.load(file)
    assert list(tsckpt.load(f"{file}.index")) == ["ours"]


def test_a_long_list_of_plain_values_is_within_the_limits(path):
    buffer = [(1, 2.0), *[None] * 500_000]
    forge.pytorch(path, state_of(**{"replay_buffer_" * 9: pickled(buffer)}, w=W), SIX)
    assert list(tsckpt.open(path)) == ["w"]


def test_every_command_says_what_it_has_left_out(path):
    forge.pytorch(path, state_of(w=W, trap=pickled(Trap())), SIX)
    results = (
        tools.ls(path),
        tools.verify(path),
        tools.diff(path, path),
        tools.convert(path, f"{path}2"),
    )
    assert all("'trap': left out" in result.notes[0] for result in results)
    forge.pytorch(path, state_of(trap=pickled(Trap())))
    with pytest.raises(errors.InvalidArgumentError, match="no tensor to write; 'trap': left out"):
        tools.convert(path, f"{path}3")
