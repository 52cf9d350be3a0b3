"""The fuzz targets, one for each parser. The first byte of an input chooses the target.

Any error but a CheckpointError is a finding, and so are two reads of one file that disagree.
"""

import contextlib
import functools
import shutil
import warnings
import zipfile
from pathlib import Path

import numpy as np

import tsckpt
from tests import forge
from tests.states import every_kind_of_state
from tests.support import FIXTURES, V1_DTYPES, V2_DTYPES, assert_same, pieces, random_tensor
from tsckpt import tensor_util, tools
from tsckpt._api.checkpoint import reader_of
from tsckpt._core import messages
from tsckpt._formats.dcp import reader as dcp_reader
from tsckpt._formats.npz import arrays as npz_arrays
from tsckpt._formats.orbax.tree import OrbaxTree
from tsckpt._formats.pytorch import payload as pytorch_payload
from tsckpt._formats.pytorch import storages
from tsckpt._formats.tensorflow import table as table
from tsckpt._formats.tensorflow.state import read_state
from tsckpt._formats.tensorflow.v1 import segments as v1_segments
from tsckpt._formats.tensorflow.v2 import strings as v2_strings
from tsckpt._formats.tensorflow.v2.index import Header
from tsckpt._kernels.encoding import _crc32c
from tsckpt._restore.nested import read_nested
from tsckpt._save.flatten import flatten
from tsckpt._storage.connect import connect
from tsckpt._storage.source import SourceFile
from tsckpt._values import tree_spec_json
from tsckpt._values.object_graph import GRAPH_KEY, VALUE_SUFFIX, Graph
from tsckpt._values.renaming import update_tree_spec
from tsckpt._values.tree_spec import Branch, tensors_in
from tsckpt.errors import CheckpointError
from tsckpt.tools._optimizers.tensorflow import optimizer_state
from tsckpt.tools._rewrite.object_graph import update_graph

MAX_FILL = 1 << 16


class AnyCrc(int):
    """A CRC that equals every number, so that checksums always pass."""

    __hash__ = int.__hash__

    def __eq__(self, other):
        return True

    def __ne__(self, other):
        return False


class AnyCrcBytes(bytes):
    """A CRC as bytes that `!=` compares by length alone, so that only a truncated one fails."""

    def __ne__(self, other):
        return len(self) != len(other)


def disable_checksums(patch):
    """Disable the checksums, and lower the thresholds so that small files take large-file paths."""
    for name in "mask", "unmask", "without_head", "without_tail":
        real = getattr(_crc32c, name)
        patch(_crc32c, name, lambda *arguments, real=real: AnyCrc(real(*arguments)))
    checksums = v2_strings._checksums

    def any_checksums(*arguments, **options):
        masked_crc, crc = checksums(*arguments, **options)
        return AnyCrcBytes(masked_crc), crc

    patch(v2_strings, "_checksums", any_checksums)
    patch(zipfile, "crc32", lambda *_: AnyCrc())
    patch(npz_arrays, "_MAX_IN_MEMORY_BYTES", 32)
    patch(storages.ZipStorage, "_check_crc", lambda *_: None)
    patch(pytorch_payload, "_MAX_SPAN_BYTES", 32)
    for module in pytorch_payload, dcp_reader:
        patch(module, "MAX_REPEATED_BYTES", MAX_FILL)
    patch(table, "_HEAD_BYTES", 128)
    patch(table, "_LARGE_BLOCK_BYTES", 256)
    patch(v1_segments, "_SEGMENT_BYTES", 32)


def allow_errors():
    """Ignore a CheckpointError, which is the right response to bad input."""
    return contextlib.suppress(CheckpointError)


def read_every_way(path):
    """List, verify and load a checkpoint, and compare partial reads with whole ones."""
    with tsckpt.open(path, verify=False, threads=1) as checkpoint:
        repr(checkpoint), checkpoint.verify()
        with allow_errors():
            _ = checkpoint.metadata
        for tensor in list(checkpoint.values())[:8]:
            with allow_errors():
                _ = tensor.nbytes, tensor.slices, tensor.covers()
                index = (*[np.s_[::-2], np.s_[1:]][: tensor.ndim], ...)
                part, whole = tensor.read(index), tensor.read()
                if tensor.dtype_name == "variant":
                    _ = [variant.type_name for variant in whole.reshape(-1)]
                else:
                    assert_same(part, whole[index])
    tsckpt.load(path, verify=False, threads=1)
    tsckpt.load(path, nested=True, verify=False, threads=1)


def v1(folder, data):
    (folder / "v1").write_bytes(data)
    read_every_way(folder / "v1")


def v2(folder, data):
    """Split the input into a data file and an index. Its first two bytes are the former's size."""
    size = int.from_bytes(data[:2])
    (folder / "v2.data-00000-of-00001").write_bytes(data[2 : 2 + size])
    (folder / "v2.index").write_bytes(data[2 + size :])
    read_every_way(folder / "v2")


def state_file(folder, data):
    (folder / "checkpoint").write_bytes(data)
    read_state(*connect(folder / "checkpoint"))


def tensor_proto(folder, data):
    try:
        proto = messages.parse("TensorProto", data)
    except ValueError:
        return
    before = tensor_util.make_ndarray(proto, max_bytes=MAX_FILL)
    if tensor_util.compress_tensor_proto(proto, 1, 1.0):
        assert_same(tensor_util.make_ndarray(proto), before)


def slice_spec(folder, data):
    spec = tsckpt.TensorSlice.parse(data.decode("latin-1"))
    assert tsckpt.TensorSlice.parse(str(spec)) == spec


def read_with_tools(path, data):
    path.write_bytes(data)
    tools.verify(path, finite=True)
    for tensor in tools.ls(path, slices=True).tensors[:8]:
        with allow_errors():
            tools.show(path, tensor.name)


def safetensors(folder, data):
    read_with_tools(folder / "fuzzed.safetensors", data)


def npz(folder, data):
    read_with_tools(folder / "fuzzed.npz", data)


def pytorch(folder, data):
    read_with_tools(folder / "fuzzed.pt", data)
    with warnings.catch_warnings(action="ignore"):
        read_every_way(folder / "fuzzed.pt")
    require_storable(folder / "fuzzed.pt")


def first_pytorch(folder, data):
    """Fuzz one member of PyTorch 0.1's archive, which the first byte chooses."""
    members = forge.first_pytorch_members()
    members[list(members)[sum(data[:1]) % len(members)]] = data[1:]
    pytorch(folder, forge.tar(members))


def sample_with_pickle(folder, sample, name, data):
    """Copy a sample's folder, give one of its files another pickle, and return the copy."""
    shutil.copytree(FIXTURES / sample, copy := folder / sample, dirs_exist_ok=True)
    forge.pytorch(copy / name, data, sample_storages(f"{sample}/{name}"))
    return copy


SHARDED_SAMPLES = [
    *((f"rank_files/layouts-{n}", "model_world_size_4_rank_0.pt") for n in ("2.5", "2.13")),
    *(
        (f"deepspeed/stage{stage}-on-2/global_step2", name)
        for stage, start in [(2, ""), (3, "zero_pp_rank_0_")]
        for name in [
            f"{start}mp_rank_00_model_states.pt",
            "zero_pp_rank_0_mp_rank_00_optim_states.pt",
        ]
    ),
]


def sharded(folder, data):
    """Fuzz one pickle among the files of ranks or of DeepSpeed. The first byte chooses which."""
    sample = SHARDED_SAMPLES[sum(data[:1]) % len(SHARDED_SAMPLES)]
    path = sample_with_pickle(folder, *sample, data[1:])
    tools.verify(path)
    with warnings.catch_warnings(action="ignore"):
        read_every_way(path)
    require_storable(path)


def orbax(folder, data):
    """Fuzz the tree's JSON. The arrays are TensorStore's to parse."""
    shutil.copytree(FIXTURES / "orbax/ocdbt-zarr2", folder / "orbax", dirs_exist_ok=True)
    (folder / "orbax/_METADATA").write_bytes(data)
    tree = OrbaxTree(*connect(folder / "orbax"))
    assert sorted(tensors_in(tree.root)) == sorted(tree.arrays)


def pytorch_pickle(folder, data):
    """Fuzz only the pickle, in a valid archive, so that no time goes on getting past zipfile."""
    forge.pytorch(path := folder / "pickled.pt", data, sample_storages("pytorch/zip.pt"))
    pytorch(folder, path.read_bytes())


@functools.cache
def sample_storages(sample):
    """Return the storages of a sample PyTorch file, by key."""
    with zipfile.ZipFile(FIXTURES / sample) as archive:
        names = (name for name in archive.namelist() if "/data/" in name)
        return {name.rpartition("/")[2]: archive.read(name) for name in names}


def dcp(folder, data):
    shutil.copytree(FIXTURES / "pytorch/dcp", folder / "dcp", dirs_exist_ok=True)
    read_with_tools(folder / "dcp/.metadata", data)
    with warnings.catch_warnings(action="ignore"):
        read_every_way(folder / "dcp")
    require_storable(folder / "dcp")


def require_storable(path):
    """Check that V2 can store, and read back, whatever tree spec a pickle yields."""
    with tsckpt.open(path) as checkpoint:
        tree_spec = reader_of(checkpoint).read_tree_spec() or Branch()
        tree_spec_json.decode(tree_spec_json.encode(tree_spec), checkpoint)


def shard_index(folder, data):
    tsckpt.save(folder / "set.safetensors", {"a": 1, "b": 2}, max_shard_bytes=8, durable=False)
    read_with_tools(folder / "set.safetensors.index.json", data)


def object_graph(folder, data):
    try:
        graph = Graph(data)
    except ValueError:
        return
    keys = [f"{name}{VALUE_SUFFIX}" for name in ("kernel", "scale", "words")]
    graph.variables(), optimizer_state(keys, graph)
    with contextlib.suppress(ValueError):
        update_graph(graph, keys, {keys[0]: f"net/{keys[0]}", keys[1]: keys[2]})
    Graph(graph.encode())


@functools.cache
def sample_state():
    """Return the index entries and the data of a checkpoint with every kind of value."""
    prefix = FIXTURES / "states/python"
    blocks = table.Table(SourceFile(*connect(f"{prefix}.index"))).blocks()
    entries = {key: value for block in blocks for key, value in zip(*block, strict=True) if key}
    return entries, Path(f"{prefix}.data-00000-of-00001").read_bytes()


def tree_spec(folder, data):
    forge.v2(path := folder / "state", *sample_state(), Header(1, tree_spec=data).encode())
    loaded = tsckpt.load(path, nested=True)
    for way in {"into": every_kind_of_state()}, {"like": every_kind_of_state()}, {"into": loaded}:
        with allow_errors(), warnings.catch_warnings(action="ignore"):
            tsckpt.load(path, **way)
    if data:
        names = list(tsckpt.load(path))
        new_names = {name: name.replace("lists", "record/list") for name in names[1:]}
        moved = update_tree_spec(tree_spec_json.decode(data, names), new_names)
        tree_spec_json.decode(tree_spec_json.encode(moved), new_names.values())


@functools.cache
def sample_of_ranks():
    """Return the reader of a checkpoint that three ranks saved, and its index entries."""
    reader = reader_of(tsckpt.open(FIXTURES / "released/0.2.0/states/ranks"))
    blocks = table.Table(reader.sources[0]).blocks()
    return reader, {
        key: value for block in blocks for key, value in zip(*block, strict=True) if key
    }


def ranks(folder, data):
    sample, entries = sample_of_ranks()
    for shard in sample.shards:
        shutil.copy(shard.path, folder)
    header = sample.header._replace(ranks=data).encode()
    (folder / "state.index").write_bytes(forge.table({b"": header, **entries}, False))
    with tsckpt.open(folder / "state") as checkpoint:
        checkpoint.verify()
        reader_of(checkpoint).select_rank(2, 3)
        read_nested(reader_of(checkpoint), ["own", "seed", "log", "by_rank"], None)


TARGETS = [
    *(v1, v2, state_file, tensor_proto, slice_spec, safetensors, npz, object_graph, tree_spec),
    *(pytorch, pytorch_pickle, dcp, shard_index, ranks, first_pytorch, sharded, orbax),
]


def try_input(folder, data):
    if data:
        with allow_errors():
            TARGETS[data[0] % len(TARGETS)](folder, data[1:])


def starting_inputs(folder):
    """Yield valid inputs of every kind, for the fuzzer to mutate."""

    def tagged(target, data):
        return bytes([TARGETS.index(target)]) + data

    def bundle(prefix):
        data = Path(f"{prefix}.data-00000-of-00001").read_bytes()
        return tagged(v2, len(data).to_bytes(2) + data + Path(f"{prefix}.index").read_bytes())

    yield tagged(ranks, sample_of_ranks()[0].header.ranks)
    boxes = [np.s_[0:1, 0:4], np.s_[1:3, 0:1], np.s_[1:3, 1:4]]
    for dtype in V2_DTYPES:
        small = random_tensor(dtype, (3, 4))
        tensors = [("a", small[0]), *pieces("b", small, boxes)]
        tsckpt.save(folder / "sound", tensors, durable=False)
        yield bundle(folder / "sound")
        for v1_tensors in [tensors, {"w": small.repeat(5, 0)}] if dtype in V1_DTYPES else []:
            tsckpt.save(folder / "sound", v1_tensors, format="v1", durable=False)
            yield tagged(v1, (folder / "sound").read_bytes())
        for as_content in {False, dtype != "string"}:
            proto = tensor_util.create_tensor_proto(small[[0, 1, 1]], as_content=as_content)
            yield tagged(tensor_proto, proto.SerializeToString())
    forge.v1(folder / "sound", 3, (40,), {((0, -1),): forge.field(7, bytes(40))}, snappy=True)
    yield tagged(v1, (folder / "sound").read_bytes())
    forge.v2(folder / "big", {b"w": forge.entry(3, (2,), bytes(8))}, bytes(8), b"\x08\x01\x10\x01")
    yield bundle(folder / "big")
    yield bundle(FIXTURES / "tensorflow/iterator/ckpt")
    yield tagged(state_file, (FIXTURES / "tensorflow/objects/checkpoint").read_bytes())
    yield tagged(tree_spec, tree_spec_json.encode(flatten(every_kind_of_state(), "").tree_spec))
    for name in "zip.pt", "legacy.pt":
        yield tagged(pytorch, (FIXTURES / "pytorch" / name).read_bytes())
    yield tagged(pytorch_pickle, zipfile.ZipFile(FIXTURES / "pytorch/zip.pt").read("zip/data.pkl"))
    inner = (FIXTURES / "pytorch/zip.pt").read_bytes()
    yield tagged(pytorch, forge.tar({"a.ckpt": inner}))
    yield tagged(pytorch, forge.zipped({"a.pth": inner, "b.pth": inner}))
    for protocol in 2, 3, 4:
        yield tagged(pytorch, forge.plain_pickle({"w": np.ones((2, 3), np.float32)}, protocol))
    for number, member in enumerate(forge.first_pytorch_members().values()):
        yield tagged(first_pytorch, bytes([number]) + member)
    for number, (sample, name) in enumerate(SHARDED_SAMPLES):
        with zipfile.ZipFile(FIXTURES / sample / name) as archive:
            yield tagged(sharded, bytes([number]) + archive.read(archive.namelist()[0]))
    yield tagged(orbax, (FIXTURES / "orbax/ocdbt-zarr2/_METADATA").read_bytes())
    yield tagged(dcp, (FIXTURES / "pytorch/dcp/.metadata").read_bytes())
    yield tagged(shard_index, b'{"weight_map": {"a": "set-00001-of-00002.safetensors"}}')
    yield tagged(slice_spec, b"0,2:-:13,4")
    yield tagged(object_graph, tsckpt.load(FIXTURES / "tensorflow/objects")[GRAPH_KEY].item())
    np.savez_compressed(
        folder / "packed.npz", a=np.eye(3), b=np.eye(2, dtype=">i2", order="F"), s="é"
    )
    yield tagged(npz, (folder / "packed.npz").read_bytes())
    for target in safetensors, npz:
        exported = folder / f"sound.{target.__name__}"
        tools.convert(folder / "packed.npz", exported, exclude="s")
        yield tagged(target, exported.read_bytes())
