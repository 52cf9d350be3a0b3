"""Each parallel strategy under `torchrun` is killed in a save, and resumes."""

import shutil

import pytest
import torch

from tests.frameworks.support import FSDP2, assert_equal, torchrun

pytestmark = pytest.mark.posix
RESHARDED = ["zero", "pipeline", *([] if FSDP2.args[0] else ["fsdp2"])]
STRATEGIES = ["ddp", "fsdp1", "fsdp1-original", *RESHARDED]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """What each rank found: in the job that was killed, and on resuming with 2 and with 3 ranks."""
    folder, copy = tmp_path_factory.mktemp("strategies"), tmp_path_factory.mktemp("copy")
    calm = torchrun("strategies.py", "crash", folder, 2, *STRATEGIES, is_killed=True)
    assert all(list(folder.glob(f"{name}/.tsckpt-*.[0-9]")) for name in STRATEGIES)
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    on_two = torchrun("strategies.py", "resume", folder, 2, *STRATEGIES)
    assert not list(folder.glob("*/.*"))
    for file in folder.glob("whole.*"):
        shutil.copy(file, copy)
    return calm, on_two, torchrun("strategies.py", "resume", copy, 3, *STRATEGIES)


def of_all_ranks(found, key):
    merged = {name: tensor for own in found for name, tensor in own[key].items()}
    return dict(sorted(merged.items()))


@pytest.mark.parametrize("name", STRATEGIES)
def test_each_rank_ends_bit_identical(results, name):
    for calm, resumed in zip(*results[:2], strict=True):
        assert resumed[f"{name} warnings"] == []
        assert_equal(resumed[name], calm[name])


def test_the_ranks_did_differ(results):
    (first, second), *_ = results
    for name, key in (
        ("ddp", "module.0.running_mean"),
        ("fsdp1", "_fsdp_wrapped_module._flat_param/exp_avg"),
    ):
        assert not torch.equal(first[f"{name} as saved"][key], second[f"{name} as saved"][key])


@pytest.mark.parametrize("name", RESHARDED)
def test_the_weights_and_moments_of_two_ranks_resume_on_three(results, name):
    calm, _, resumed = results
    assert_equal(of_all_ranks(resumed, f"{name} as saved"), of_all_ranks(calm, f"{name} as saved"))
    for own in resumed:
        (warning,) = own[f"{name} warnings"]
        assert "values for 'rng', and" in warning


def test_on_three_ranks_batch_norm_has_rank_0s_statistics(results):
    (first, _), _, resumed = results
    for own in resumed:
        assert_equal(own["ddp as saved"], first["ddp as saved"])
        (warning,) = own["ddp warnings"]
        assert "'model/0.running_mean', 'model/0.running_var', 'rng'" in warning


def test_flat_shards_are_refused_on_three_ranks_and_the_way_out_works(results):
    for own in results[2]:
        for name in "fsdp1", "fsdp1-original":
            assert "cannot be resharded" in own[name] and "FSDP.optim_state_dict" in own[name]
        assert_equal(*own["way out"])


def test_fsdp1s_sharded_state_dict_is_refused_by_name(results):
    assert "'model/0.weight': a ShardedTensor is not supported" in results[1][0]["sharded"]
