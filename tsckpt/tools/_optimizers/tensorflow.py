"""Finds the state of TensorFlow's optimizers, by the object graph and by tensor names."""

import re
from collections.abc import Collection

from tsckpt._values.object_graph import Graph
from tsckpt.tools._common.names import tensors_by_attribute

_TF1_OPTIMIZERS = (
    "Adam|AdamW|AdamWeightDecay|AdamWeightDecayOptimizer|Adamax|AdaMax|Nadam|LazyAdam|AMSGrad|LAMB"
    "|Adadelta|Adagrad|AdagradDA|ProximalAdagrad|Adafactor|Ftrl|Momentum|MomentumW|LARSOptimizer"
    "|RMSProp|RMSprop|SGD|AddSign|PowerSign"
)
_STATE_NAME = re.compile(
    rf"/({_TF1_OPTIMIZERS}|adam_[mv]|lamb_[mv]|adafactor_(m|v|vr|vc))(_[0-9]+)?$"  # a slot
    rf"|(^|/)({_TF1_OPTIMIZERS})(_[0-9]+)?/"  # Keras's slots
    r"(iter|iterations|decay|lr|learning_rate|beta_[12]|rho|momentum"
    r"|.*/(m|v|vhat|rms|mg|momentum|accumulator|linear|accum_grad|accum_var))$"
    r"|(^|/)beta[12]_power(_[0-9]+)?$"
    r"|_slot_(m|v|vr|vc)$"  # Mesh TensorFlow's Adafactor
    r"|/\.OPTIMIZER_SLOT/"  # TensorFlow 2's keys, for when the object graph is lost
    r"|(^|/)optimizer/(iter|_?iterations|_?learning_rate|decay|beta_[12]|_variables/[0-9]+)(/|$)"
)
# Every name that matches `_STATE_NAME` contains one of these.
_STATE_KEYWORDS = (
    *_TF1_OPTIMIZERS.split("|"),
    "adam_",
    "lamb_",
    "adafactor_",
    "_power",
    "_slot_",
    "OPTIMIZER",
    "optimizer/",
)
_STEP_COUNTERS = {b"iterations", b"_iterations"}
# The only children of an older Keras optimizer that has no slots.
_SETTINGS = {b"iter", b"learning_rate", b"decay", b"momentum", b"rho", b"beta_1", b"beta_2"}
_MODEL_WEIGHTS = b"_trainable_variables"


def optimizer_state(names: Collection[str], graph: Graph | None) -> set[str]:
    """Return the names of the tensors that belong to TensorFlow optimizers.

    With an object graph, those are the tensors that the model cannot reach. The graph overrides the
    names, since Keras 3 stores a model's weights under the optimizer's keys.
    """
    # One search for keywords in all the names is far quicker than running the regex on each.
    joined = "\n".join(names)
    may_have_any = any(word in joined for word in _STATE_KEYWORDS)
    state = set(filter(_STATE_NAME.search, names)) if may_have_any else set()
    if graph is not None:
        model = _reachable_without_optimizers(graph)
        for (number, _), tensors in tensors_by_attribute(graph, names).items():
            (state.difference_update if number in model else state.update)(tensors)
    return state


def weights_under_optimizer_keys(names: Collection[str]) -> set[str]:
    """Return the model weights that Keras 3 has stored under an optimizer's keys."""
    return {name for name in names if f"/{_MODEL_WEIGHTS.decode()}/" in name}


def _is_optimizer(graph: Graph, number: int) -> bool:
    """Return whether a node has slots, or the children of a Keras optimizer.

    A step counter and a learning rate are not enough, since a model may have its own.
    """
    names = graph.edges[number].keys()
    is_keras = b"_variables" in names and not names.isdisjoint(_STEP_COUNTERS)
    return bool(graph.nodes[number].slots) or is_keras or {b"iter", b"decay"} <= names <= _SETTINGS


def _reachable_without_optimizers(graph: Graph) -> set[int]:
    """Return the nodes that the root reaches without passing through an optimizer.

    An optimizer's edge to the model's weights is followed, and so are all edges of the root.
    """
    optimizers = {number for number in range(len(graph.nodes)) if _is_optimizer(graph, number)}
    optimizers |= {edges[b"optimizer"] for edges in graph.edges if b"optimizer" in edges}
    seen, pending = {0}, [0]
    while pending:
        number = pending.pop()
        for name, child in graph.edges[number].items():
            is_followed = not number or number not in optimizers or name == _MODEL_WEIGHTS
            if is_followed and child not in seen:
                seen.add(child)
                pending.append(child)
    return seen
