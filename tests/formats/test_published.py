"""PyTorch's files in other layouts than `torch.save`'s, read without PyTorch."""

import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np
import pytest

import tsckpt
from tests import forge
from tests.states import exactly, pytorch_sample
from tests.support import FIXTURES, assert_same
from tsckpt import errors, tools
from tsckpt._formats.pytorch import files, published

ZIP, LEGACY = ((FIXTURES / "pytorch" / name).read_bytes() for name in ("zip.pt", "legacy.pt"))
STATE = pytorch_sample()
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
LARGE = np.arange(2**18, dtype=np.float32)

pytestmark = pytest.mark.filterwarnings("ignore:.*NumPy arrays are plain values")


PACKERS = {
    "tar": forge.tar,
    "gzip": lambda members: gzip.compress(forge.tar(members)),
    "zip": forge.zipped,
    "deflate": lambda members: forge.zipped(members, zipfile.ZIP_DEFLATED),
}
SAMPLES = {
    **{name: pack({"a.pth": ZIP, "b.pth": ZIP}) for name, pack in PACKERS.items()},
    "first": forge.tar(forge.first_pytorch_members()),
    **{f"pickle-{n}": forge.plain_pickle({"w": GRID, "v": GRID[0]}, n) for n in (2, 3, 4)},
}


@pytest.mark.parametrize("inner", [ZIP, LEGACY], ids=["zip", "legacy"])
@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
def test_an_archive_gives_its_only_checkpoint(tmp_path, pack, inner):
    members = {"config.yaml": b"a: 1", "._model_weights.ckpt": b"?", "./model_weights.ckpt": inner}
    (file := tmp_path / "speech.nemo").write_bytes(pack(members))
    for path in [file] if file.read_bytes().startswith(b"PK") else [file, tmp_path]:
        assert exactly(tsckpt.load(path, nested=True)) == exactly(STATE)
        assert tools.verify(path).ok
    assert tsckpt.open(file).format == "pytorch"


def test_several_checkpoints_in_an_archive_are_a_dict_and_keep_their_storages_apart(tmp_path):
    forge.pytorch(tmp_path / "other", b"}.", {"0": bytes(96)})
    members = {"data": b"{}", "policy.pth": ZIP, "policy.optimizer.pth": LEGACY}
    members["variables.pth"] = (tmp_path / "other").read_bytes()
    (file := tmp_path / "ppo.zip").write_bytes(forge.zipped(members))
    expected = {"policy": STATE, "policy.optimizer": STATE, "variables": {}}
    assert exactly(tsckpt.load(file, nested=True)) == exactly(expected)
    file.write_bytes(forge.zipped(members | {"policy.pth": ZIP.replace(GRID.tobytes(), bytes(96))}))
    with pytest.raises(errors.DataLossError, match=r"ppo\.zip: tensor 'policy/.* fails its check"):
        tsckpt.load(file)


def test_an_archive_with_weights_that_are_not_read_is_refused(tmp_path):
    for name in "model.safetensors", "pytorch_model-00001-of-00002.bin":
        (file := tmp_path / "model.tar").write_bytes(forge.tar({name: b"", "optimizer.pt": ZIP}))
        with pytest.raises(errors.DataLossError, match=f"holds '{name}', .* once you unpack it"):
            tsckpt.open(file)
    file.write_bytes(forge.tar({"a.pt": ZIP, "b.pt": b""}))
    with pytest.raises(errors.DataLossError, match=r"model\.tar: .*the member 'b\.pt'"):
        tsckpt.open(file)


def test_a_file_is_not_mistaken_for_an_archive_nor_an_archive_for_a_file(tmp_path):
    for length in range(150, 260):
        forge.pytorch(file := tmp_path / "a.pt", forge.opcodes("x" * length + "ustar\x0000") + b".")
        assert len(tsckpt.load(file, nested=True)["value"]) == length + 8
    file.write_bytes(forge.zipped({"m.pt": ZIP, "data/data.pkl": b"N."}))
    assert exactly(tsckpt.load(file, nested=True)) == exactly(STATE)


def test_pytorchs_first_format(tmp_path):
    (file := tmp_path / "resnet.pth").write_bytes(SAMPLES["first"])
    assert_same(
        tsckpt.load(file), {"w": GRID, "turned": GRID.T, "row": GRID[2], "none": GRID[0, :0]}
    )


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_a_plain_pickle(tmp_path, protocol):
    state = {"large": LARGE, "small": GRID, "again": LARGE + 1}
    (file := tmp_path / "weights.pkl").write_bytes(forge.plain_pickle(state, protocol))
    assert_same(tsckpt.load(file), state)
    assert_same(tsckpt.open(file)["small"][1:, ::2], GRID[1:, ::2])
    tools.convert(file, tmp_path / "model.safetensors")
    assert_same(tsckpt.load(tmp_path), state)


def test_large_storages_stay_in_a_plain_pickle_and_the_rest_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_PICKLE_BYTES", LARGE.nbytes // 2)
    (file := tmp_path / "model.pt").write_bytes(forge.plain_pickle({"w": LARGE}, 4))
    assert_same(tsckpt.open(file)["w"].mmap(), LARGE)
    (file := tmp_path / "old.pt").write_bytes(forge.plain_pickle({"w": LARGE}, 2))
    with pytest.raises(errors.DataLossError, match="over the limit of 524,288 bytes"):
        tsckpt.open(file)


def test_a_storage_that_is_parsed_over_and_over_is_refused(tmp_path):
    arguments = pickle.dumps((forge.legacy_storage(GRID),), 3)[:-1] + b"q\7"
    calls = b"ctorch.storage\n_load_from_bytes\nq\x08" + b"h\x08h\7R" * 9
    (file := tmp_path / "model.pt").write_bytes(
        b"\x80\3%b0%b%b." % (forge.opcodes("." * 99), arguments, calls)
    )
    with pytest.raises(errors.DataLossError, match="more than once"):
        tsckpt.open(file)


def test_the_members_of_a_tar_archive_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(published, "MAX_TAR_MEMBERS", 1)
    (file := tmp_path / "model.tar").write_bytes(SAMPLES["tar"])
    with pytest.raises(errors.DataLossError, match="over the limit of 1 members"):
        tsckpt.open(file)


def test_a_pickle_or_an_archive_counts_in_its_folder_only_under_a_checkpoints_name(tmp_path):
    (tmp_path / "best.pt").write_bytes(ZIP)
    (tmp_path / "vocabulary.pkl").write_bytes(pickle.dumps({"a": 1}))
    (tmp_path / "backup.tar").write_bytes(SAMPLES["tar"])
    assert tsckpt.open(tmp_path).path == str(tmp_path / "best.pt")
    assert len(tools.verify(tmp_path).checkpoints) == 1


def test_a_damaged_tar_header_hides_no_member(tmp_path):
    with tarfile.open(fileobj=io.BytesIO(data := SAMPLES["tar"])) as archive:
        at = archive.getmember("b.pth").offset
    (file := tmp_path / "model.tar").write_bytes(data[:at] + b"c" + data[at + 1 :])
    with pytest.raises(errors.DataLossError, match="damaged header"):
        tsckpt.open(file)


@pytest.mark.parametrize("data", SAMPLES.values(), ids=SAMPLES)
def test_a_file_that_is_cut_off_is_named_unless_only_padding_is_lost(tmp_path, data):
    (file := tmp_path / "model.nemo").write_bytes(data)
    whole = tsckpt.load(file)
    for size in sorted({*range(0, len(data), 512), *range(1, len(data), len(data) // 40)}):
        file.write_bytes(data[:size])
        try:
            assert_same(tsckpt.load(file), whole)
        except errors.DataLossError as error:
            assert error.path == str(file)
        else:
            assert not any(data[size:])
