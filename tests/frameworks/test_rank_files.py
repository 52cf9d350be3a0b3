"""Files that real jobs of PyTorch saved, one for each rank. Running this module writes a sample."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import tsckpt
from tests.frameworks.support import FSDP2, assert_equal, torchrun
from tests.support import FIXTURES
from tsckpt import errors, tools


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, torchrun("rank_files.py", "files", folder, 4)


@pytest.mark.parametrize("name", ["layouts", "legacy"])
def test_every_way_of_sharding_is_joined(job, name):
    folder, found = job
    loaded = tsckpt.torch.load(folder / name)
    assert_equal(sorted(loaded.items()), sorted(found[0][name].items()))
    assert tools.verify(folder / name).ok


@FSDP2
def test_fsdp2s_state_is_read_whole_and_resumed(job):
    folder, found = job
    with pytest.warns(RuntimeWarning, match="4 ranks saved different values for 'model/1.running"):
        loaded = tsckpt.load(folder / "fsdp")
    assert_equal(
        [(name, torch.from_numpy(array)) for name, array in loaded.items()],
        sorted(found[0]["fsdp"].items()),
    )
    assert not torch.equal(*(one["fsdp"]["model/1.running_mean"] for one in found[:2]))
    for own in found:
        assert_equal(own["resumed"], own["fsdp"])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("sum", "placement is Partial"), ("stages", "on another mesh"), ("ragged", "shape in .*_1")],
)
def test_what_cannot_be_joined_is_refused_and_spares_the_rest(job, name, cause):
    folder, found = job
    with pytest.raises(errors.UnimplementedError, match=f"'{name}' cannot be read: .*{cause}"):
        tsckpt.load(folder / "refused", name)
    assert_equal(tsckpt.torch.load(folder / "refused", "rows")["rows"], found[0]["layouts"]["rows"])


@pytest.mark.filterwarnings("ignore:.*NumPy arrays are plain", "error:.*different values")
def test_pipeline_stages_are_joined_and_a_missing_one_is_named(job):
    folder = job[0] / "stages"
    layers = {name: array.tolist() for name, array in tsckpt.load(folder).items()}
    assert layers == {"layer0": [0, 0, 1, 1], "layer1": [2, 2, 3, 3]}
    if torch.__version__ >= "2.10":  # before that, a mesh does not know the job's other ranks
        for file in folder.glob("*_[23].pt"):
            file.unlink()
        with pytest.raises(
            errors.NotFoundError, match=r"rank_2\.pt: the file of rank 2 is missing"
        ):
            tsckpt.open(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        first = torchrun("rank_files.py", "files", Path(work), 4)[0]
        for name in first.keys() & {"layouts", "fsdp"}:
            sample = FIXTURES / "rank_files" / f"{name}-{torch.__version__.rpartition('.')[0]}"
            shutil.copytree(Path(work, name), sample)
            save_file({k: v.clone() for k, v in first[name].items()}, f"{sample}.safetensors")
