"""Named tuples are recognised as optax states by their fields."""

import pytest

from tsckpt._values.tree_spec import ARRAY, Branch
from tsckpt.tools._optimizers.finder import is_optax_state


def named(*fields):
    branch = Branch("tuple", dict.fromkeys(range(len(fields)), ARRAY))
    branch.fields = fields
    return branch


def chain(*links):
    return Branch("tuple", dict(enumerate(links)))


@pytest.mark.parametrize(
    ("branch", "expected"),
    [
        (named("count", "mu", "nu"), True),
        (named("count", "hyperparams", "inner_state"), True),
        (chain(named("trace"), named()), True),
        (chain(named(), chain(named("nu"), named())), True),
        (named("count", "ema"), False),
        (named("params", "opt_state"), False),
        (named("mu", "sigma"), False),
        (chain(named("kernel", "bias"), named("trace")), False),
        (chain(named(), named()), False),
    ],
)
def test_what_counts(branch, expected):
    assert is_optax_state(branch, "x", {}) == expected
