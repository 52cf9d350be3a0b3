"""Tensors on an accelerator.

Without a GPU, two stand in for it. PyTorch's lazy device is a real one that offers no memory to
read. And CPU tensors are passed off as a device's, which lets a test watch the buffers.
"""

import contextlib
import threading
import types

import pytest
import torch
import torch._lazy.ts_backend

import tsckpt
from tests.frameworks.support import assert_equal
from tests.states import Stateful, on_ranks
from tests.support import flip_byte
from tsckpt._restore import reads
from tsckpt._save.digests import digests_of
from tsckpt._training import snapshot
from tsckpt._values.handlers.pytorch import accelerators, memory

torch._lazy.ts_backend.init()
DOWNLOAD_BYTES, UPLOAD_BYTES = 50_000, 300_000


@pytest.fixture
def buffer_sizes(monkeypatch):
    sizes, make = [], accelerators.HostBuffer.__init__

    def watched(buffer, size, is_pinned):
        sizes.append(size)
        make(buffer, size, is_pinned)

    monkeypatch.setattr(accelerators.HostBuffer, "__init__", watched)
    monkeypatch.setattr(accelerators, "DOWNLOAD_BYTES", DOWNLOAD_BYTES)
    monkeypatch.setattr(reads, "UPLOAD_BYTES", UPLOAD_BYTES)
    return sizes


@pytest.fixture(params=["passed off", "lazy", "cuda"])
def device(request, monkeypatch, buffer_sizes):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param != "passed off":
        return request.param
    monkeypatch.setattr(memory, "is_on_host", lambda _: False)
    monkeypatch.setattr(memory, "is_host", lambda _: False)
    return "cpu"


def new_state(device, scale=1):
    large = torch.arange(3 * 250 * 301).reshape(3, 250, 301).float() * scale
    tensors = {"large": large, "half": large[0].half(), "small": large[0, 0], "one": large[0, 0, 1]}
    state = {name: tensor.clone().to(device) for name, tensor in tensors.items()}
    view = large.clone().to(device).permute(2, 0, 1)[::2]
    return state | {"view": view, "none": torch.empty(0, 2).to(device)}


@pytest.mark.parametrize("format", ["v2", "v1", "safetensors", "npz"])
def test_both_ways_pass_through_bounded_buffers(tmp_path, device, buffer_sizes, format):
    path, threads = tmp_path / f"m.{format}", 1 if device == "lazy" else 2
    tsckpt.save(path, new_state(device), format=format, threads=threads)
    assert set(buffer_sizes) == {DOWNLOAD_BYTES}
    buffer_sizes.clear()
    calls, state = [], new_state(device, 0)
    assert tsckpt.load(path, into=state, progress=lambda *call: calls.append(call)) is state
    assert buffer_sizes == [UPLOAD_BYTES]
    assert calls[-1] == (sum(tensor.nbytes for tensor in state.values()),) * 2
    assert_equal(state, new_state("cpu"))


def in_the_background(path, state):
    with tsckpt.CheckpointManager(f"{path}-run", threads=1) as manager:
        manager.save(1, state, background=True)
        state["large"].zero_()
    tsckpt.tools.convert(f"{path}-run", path)


def by_writer(path, state):
    with tsckpt.Writer(path, max_shard_bytes=200_000, threads=1) as writer:
        writer.add("large", state["large"])
        state.pop("large").zero_()
        for name, tensor in state.items():
            writer.add(name, tensor)


def by_group(path, state):
    assert on_ranks(2, lambda group: tsckpt.save(path, state, group=group, threads=1)) == [None] * 2


@pytest.mark.parametrize("save", [in_the_background, by_writer, by_group])
def test_other_ways_of_saving_and_a_load_onto_the_device(path, device, save):
    save(path, new_state(device))
    loaded = tsckpt.torch.load(path, device=device)
    assert {tensor.device.type for tensor in loaded.values()} == {device}
    assert_equal(loaded, new_state("cpu"))


@pytest.mark.parametrize("ending", ["", ".safetensors"])
def test_pieces(path, device, ending):
    def piece(array, start):
        return {"w": tsckpt.Piece(array.clone().to(device), shape=whole.shape, start=start)}

    whole, path = new_state("cpu")["large"], path + ending
    with tsckpt.Writer(path, threads=1) as writer:
        for row in range(3):
            writer.add("w", piece(whole[row : row + 1], (row, 0, 0))["w"])
    columns = tsckpt.load(path, into=piece(0 * whole[:, :, 7:], (0, 0, 7)))["w"].array
    assert_equal(columns, whole[:, :, 7:])


def test_a_fresh_optimizers_state_is_made_on_its_parameters_device(path, device):
    def new():
        model = torch.nn.Linear(300, 200).to(device)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    (saved := new())["model"](torch.ones(300).to(device)).sum().backward()
    saved["optimizer"].step()
    tsckpt.save(path, saved, threads=1)
    state = tsckpt.load(path, into=new())
    assert state["optimizer"].state[state["model"].weight]["exp_avg"].device.type == device
    assert_equal(state["optimizer"].state_dict(), saved["optimizer"].state_dict())


@pytest.fixture(params=["lazy", "cuda"])
def real_device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def test_a_new_tensor_goes_to_its_templates_device_or_else_to_its_own(path, real_device):
    def new():
        weight, rate = (torch.full(shape, 0.5).to(real_device) for shape in ((2,), ()))
        optimizer = torch.optim.SGD([torch.nn.Parameter(weight)], rate)
        return {"optimizer": optimizer, "object": Stateful({"empty": weight[:0]})}

    on_both = {"best": torch.ones(2).to(real_device), "rng": torch.ones(2)}
    tsckpt.save(path, new() | on_both | {"object": Stateful({"empty": torch.ones(2)})}, threads=1)
    state = tsckpt.load(path, into=new() | dict.fromkeys(on_both))
    rate, grown = state["optimizer"].param_groups[0]["lr"], state["object"].state["empty"]
    assert [one.device.type for one in (rate, grown, state["best"])] == [real_device] * 3
    assert state["rng"].is_cpu and tsckpt.torch.load(path)["best"].is_cpu
    assert_equal([rate, grown, state["best"]], [torch.tensor(0.5), torch.ones(2), torch.ones(2)])


def test_a_tensor_of_a_device_that_is_not_there_comes_to_the_cpu(path, monkeypatch):
    monkeypatch.setattr(memory, "leaf_type_of", lambda tensor: "torch:cuda:99")
    tsckpt.save(path, {"w": torch.ones(2)})
    assert tsckpt.load(path, into={"w": None})["w"].is_cpu


with_addresses = pytest.mark.parametrize("device", ["passed off", "cuda"], indirect=True)


@with_addresses
def test_shared_memory_on_a_device_must_have_one_value(path, device):
    target = torch.zeros(4).to(device)
    tsckpt.save(path, {"a": torch.ones(4), "b": torch.ones(2), "c": torch.zeros(4)})
    with pytest.raises(tsckpt.errors.InvalidArgumentError, match="shares memory"):
        tsckpt.load(path, into={"a": target, "c": target.detach()})
    assert not target.any()
    tsckpt.load(path, into={"a": target, "b": target[1:3]})
    assert target.all()


@with_addresses
def test_a_storage_that_is_freed_during_a_save_from_a_device_is_an_error(path, device):
    tensor = torch.ones(8 << 20).to(device)
    with pytest.raises(tsckpt.errors.InvalidArgumentError, match="storage"):
        tsckpt.save(
            path, {"w": tensor}, progress=lambda *_: tensor.untyped_storage().resize_(0), threads=1
        )


def test_damage_never_reaches_the_device(path, device):
    tsckpt.save(path, {"w": torch.ones(9)})
    flip_byte(f"{path}.data-00000-of-00001", 3)
    with pytest.raises(tsckpt.errors.DataLossError, match="'w' fails its checksum"):
        tsckpt.load(path, into={"w": (target := torch.zeros(9).to(device))})
    assert not target.cpu().any()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
def test_replicas_are_compared_whole_and_without_a_download(
    device, buffer_sizes, monkeypatch, dtype
):
    def digest(tensor):
        return digests_of([("w", tensor.to(device))], "", 1)

    if device == "lazy":
        monkeypatch.setattr(accelerators, "DOWNLOAD_BYTES", 4 << 20)  # each block is compiled anew
    tensor = (torch.arange(800 * 801).reshape(800, 801) % 7).to(dtype)  # more than one block
    others = [tensor.T.contiguous().T, tensor.roll(1), tensor.flip(0), tensor.reshape(801, 800)]
    for position in 0, 77_777, tensor.numel() - 1:
        others.append(other := tensor.clone())
        other.view(-1).view(torch.uint8)[(position + 1) * tensor.element_size() - 1] ^= 0x80
    assert [digest(one) == digest(tensor) for one in others] == [True] + [False] * 6
    assert device == "lazy" or not buffer_sizes  # that device has no memory to look at


@pytest.mark.parametrize("format", ["v2", "v1", "safetensors", "background"])
def test_a_device_without_streams_is_read_by_the_calling_thread_alone(path, monkeypatch, format):
    threads, part_of = set(), accelerators.part_of
    monkeypatch.setattr(memory, "is_on_host", lambda _: False)
    monkeypatch.setattr(
        accelerators, "part_of", lambda *call: threads.add(threading.get_ident()) or part_of(*call)
    )
    state = {"floats": torch.rand(9 << 20), "varints": torch.ones(9 << 20, dtype=torch.int16)}
    if format == "background":
        with tsckpt.CheckpointManager(path, incremental=True, threads=4) as manager:
            manager.save(1, state, background=True)
            manager.save(2, state)
    else:
        tsckpt.save(path := f"{path}.{format}", state, format=format, threads=4)
    assert threads == {threading.get_ident()}
    assert_equal(tsckpt.torch.load(path), state)


class LateStream:
    """A stream whose copies happen as late as they may."""

    current = None

    def __init__(self, device=None):
        self.copies = []

    def synchronize(self):
        while self.copies:
            self.copies.pop(0)()

    @contextlib.contextmanager
    def made_current(self):
        LateStream.current = self
        yield
        LateStream.current = None


@pytest.fixture(params=["simulated", "cuda"])
def pinning(request, monkeypatch):
    """Gives a device that has streams, and the sizes of the pinned slabs that were allocated."""
    sizes, new_buffer = [], accelerators.DeviceStream.new_buffer
    monkeypatch.setattr(snapshot, "_SLAB_BYTES", 128 << 10)  # so that tensors span several
    monkeypatch.setattr(
        accelerators.DeviceStream,
        "new_buffer",
        lambda own, n: sizes.append(n) or new_buffer(own, n),
    )
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return "cuda", sizes

    def copy_(target, source, non_blocking=False):
        if not non_blocking:
            return real_copy(target, source)
        LateStream.current.copies.append(lambda: real_copy(target, source))

    real_copy, host_bytes = torch.Tensor.copy_, accelerators._host_bytes
    module = types.SimpleNamespace(
        Stream=LateStream, stream=LateStream.made_current, current_stream=LateStream
    )
    monkeypatch.setattr(torch.Tensor, "copy_", copy_)
    monkeypatch.setattr(memory, "is_on_host", lambda _: False)
    monkeypatch.setattr(accelerators, "_DEVICES_WITH_PINNING", ("cpu",))
    monkeypatch.setattr(accelerators, "module_for", lambda _: module)
    monkeypatch.setattr(
        accelerators, "_host_bytes", lambda size, is_pinned: host_bytes(size, False)
    )
    return "cpu", sizes


@pytest.mark.parametrize(
    "options", [{}, {"max_shard_bytes": 200_000}, {"format": "v1"}, {"incremental": True}]
)
def test_a_background_save_keeps_its_pinned_memory_and_waits_for_its_copies(path, pinning, options):
    def with_more(state):
        piece = tsckpt.Piece(state["large"] + 1, shape=state["large"].shape, start=(0, 0, 0))
        conjugated = torch.complex(state["large"], state["large"]).conj()
        return state | {"tied": state["large"], "piece": piece, "conjugated": conjugated}

    device, sizes = pinning
    with tsckpt.CheckpointManager(path, progress=lambda *_: None, **options) as manager:
        for step, scale in enumerate([1, 2, 2, 2, 2]):
            manager.save(step, state := with_more(new_state(device, scale)), background=True)
            state["large"].zero_()
            expected = with_more(new_state("cpu", scale))
            expected["piece"] = expected["piece"].array
            manager.wait()
            assert_equal(sorted(tsckpt.torch.load(path).items()), sorted(expected.items()))
    assert sizes == [256 << 10, 512 << 10, 1 << 20, 2 << 20, 4 << 20]


def test_a_background_save_does_without_pinned_memory_if_there_is_none(path, pinning, monkeypatch):
    def refuse(size, is_pinned):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(accelerators, "_host_bytes", refuse)
    with tsckpt.CheckpointManager(path) as manager:
        manager.save(1, new_state(pinning[0]), background=True)
    assert_equal(tsckpt.torch.load(path), new_state("cpu"))


def test_a_snapshot_has_the_result_of_work_that_is_still_queued(path, real_device):
    tensor = torch.zeros(1 << 24 if real_device == "cuda" else 1 << 16).to(real_device)
    with tsckpt.CheckpointManager(path) as manager:
        for step in range(1, 4):
            for _ in range(50):
                tensor += 1
            manager.save(step, {"w": tensor}, background=True)
    assert [set(manager.restore(step)["w"][::999]) for step in (1, 2, 3)] == [{50}, {100}, {150}]
