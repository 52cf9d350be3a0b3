import dataclasses

import numpy as np
import pytest
from omegaconf import OmegaConf

import tsckpt
from tsckpt import errors


def test_a_config_comes_back_resolved_with_the_keys_that_it_gained(path):
    saved = {"widths": [8, {"a": 1}], "rate": 0.1, "copy": "${rate}", "todo": "???", "in": {"n": 1}}
    tsckpt.save(path, {"config": OmegaConf.create(saved), "w": np.ones(1)})
    expected = saved | {"copy": 0.1}
    assert tsckpt.load(path, nested=True)["config"] == expected
    OmegaConf.set_struct(config := OmegaConf.create({"widths": [1], "rate": 1, "in": {}}), True)
    restored = tsckpt.load(path, into={"config": config, "w": np.zeros(1)})["config"]
    assert restored is not config and OmegaConf.is_struct(restored)
    assert OmegaConf.to_container(restored) == OmegaConf.to_container(config) == expected


def test_text_that_looks_like_an_interpolation_stays_text(path):
    tsckpt.save(path, config := OmegaConf.create({"a": 1, "text": r"\${a}", "odd": r"\\\${a}"}))
    restored = tsckpt.load(path, into=OmegaConf.create({"text": "", "odd": ""}))
    assert (restored.text, restored.odd) == (config.text, config.odd) == ("${a}", r"\${a}")


def test_a_config_that_cannot_be_resolved_or_whose_schema_refuses(path):
    with pytest.raises(errors.InvalidArgumentError, match=r"'config': OmegaConf refuses.*'b'"):
        tsckpt.save(path, {"config": OmegaConf.create({"a": "${b}"})})
    tsckpt.save(path, {"config": {"width": "wide"}, "w": np.ones(1)})
    config = OmegaConf.structured(dataclasses.make_dataclass("Schema", [("width", int, 1)]))
    with pytest.raises(errors.InvalidArgumentError, match=r"'config': OmegaConf refuses.*'wide'"):
        tsckpt.load(path, into={"config": config, "w": (target := np.zeros(1))})
    assert config.width == 1 and not target.any()
