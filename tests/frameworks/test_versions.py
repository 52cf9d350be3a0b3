"""A framework that is too old is refused by name."""

import re
from pathlib import Path

import pytest

from tests.support import run_python
from tsckpt._core.versions import OLDEST

SCRIPT = """
import sys, numpy, tsckpt, jax, flax.nnx, lightning, torch

def attempt(module, version, call):
    own, module.__version__ = module.__version__, version
    try:
        tsckpt.save(sys.argv[1], {"w": numpy.ones(2, "f4")})
        call()
    except tsckpt.errors.UnimplementedError as error:
        print(error.reason)
    module.__version__ = own

attempt(torch, "2.4.1+cpu", tsckpt.torch.group)
attempt(torch, "1.13.0", lambda: tsckpt.save(sys.argv[1], {"w": torch.ones(2)}))
attempt(torch, "2.4.0", lambda: tsckpt.load(sys.argv[1], into=torch.nn.Linear(1, 1)))
attempt(jax, "0.4.38", lambda: tsckpt.load(sys.argv[1], into={"w": jax.numpy.ones(2)}))
attempt(flax, "0.10.7", lambda: tsckpt.save(sys.argv[1], {"w": flax.nnx.Param(numpy.ones(2))}))
attempt(lightning, "2.3.3", tsckpt.lightning.CheckpointIO)
attempt(torch, "2.10.0a0+git1", tsckpt.torch.group)
"""


def test_each_old_framework_is_refused_only_where_it_is_used(path):
    assert re.findall(r"needs (.*) or later, but this is (.*);", run_python(SCRIPT, path)) == [
        *[("PyTorch 2.5", version) for version in ("2.4.1+cpu", "1.13.0", "2.4.0")],
        *[("JAX 0.7", "0.4.38"), ("Flax 0.11", "0.10.7"), ("Lightning 2.4", "2.3.3")],
    ]


@pytest.mark.parametrize(("name", "version"), dict(OLDEST.values()).items())
def test_the_readme_states_each_floor(name, version):
    readme = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    assert f"{name} {version[0]}.{version[1]}" in " ".join(readme.split())
