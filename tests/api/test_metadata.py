import json

import numpy as np
import pytest

import tsckpt
from tsckpt import cli, errors

NOTES = {"run": "é\x1b[0m", "loss": 0.5, "sizes": [1, None, {"a": True}]}


def test_every_way_of_saving_keeps_it(tmp_path):
    manager = tsckpt.CheckpointManager(tmp_path)
    tsckpt.save(manager.path(1), {"w": 1}, metadata=NOTES)
    tsckpt.Writer(manager.path(2), metadata=NOTES).close()
    manager.save(3, {"w": 1}, metadata=(changing := dict(NOTES)), background=True)
    changing.clear()
    manager.commit_parts(4, [manager.save_part(4, {"w": 1})], metadata=NOTES)
    tsckpt.commit_parts(path := manager.path(5), [tsckpt.save_part(path, {})], metadata=NOTES)
    assert [tsckpt.open(manager.path(step)).metadata for step in range(1, 6)] == [NOTES] * 5
    tsckpt.save(path, {"w": 1})
    assert tsckpt.open(path).metadata == {}


def test_megabytes_of_it_and_numpys_numbers(path):
    for _ in range(2):  # a save reads the header of what it replaces
        tsckpt.save(path, {"w": 1}, metadata={"text": "x" * 3_000_000, "n": np.float32(0.5)})
    assert tsckpt.open(path).metadata == {"text": "x" * 3_000_000, "n": 0.5}


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ([1], "must be a mapping"),
        ({"a": {1: 2}}, r"metadata\['a'\] has the key 1"),
        ({"a": [b""]}, r"metadata\['a'\]\[0\] is a bytes"),
        ((loop := {}).setdefault("a", loop), "nests more than"),
    ],
)
def test_what_json_would_change_is_refused(path, metadata, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        tsckpt.save(path, {"w": 1}, metadata=metadata)


def test_other_formats_keep_what_they_can_and_refuse_the_rest(path):
    tsckpt.save(file := f"{path}.safetensors", {"w": 1}, metadata=NOTES)
    assert tsckpt.open(file).metadata == NOTES
    for other, format in (path, "v1"), (f"{path}.npz", "npz"):
        with pytest.raises(errors.UnimplementedError, match="the metadata 'n'; use V2"):
            tsckpt.save(other, {"w": 1}, format=format, metadata={"n": 1})


def test_ls_shows_it_as_text(path, capsys):
    tsckpt.save(path, {"w": 1}, metadata=NOTES | {"\x1b[1m": "\x9b"})
    cli.main(["ls", path])
    text = capsys.readouterr().out
    assert "  loss: 0.5\n" in text and "é" in text and not {"\x1b", "\x9b"} & set(text)
    cli.main(["ls", path, "--json"])
    assert json.loads(capsys.readouterr().out)["metadata"].items() > NOTES.items()
