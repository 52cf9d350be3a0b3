"""Tells an optimizer's state from the model's."""

import re
from collections.abc import Collection

from tsckpt._formats.object_graph import Graph
from tsckpt.tools._surgery import tensors_by_attribute

_TF1_OPTIMIZERS = (
    "Adam|AdamW|AdamWeightDecay|AdamWeightDecayOptimizer|Adamax|AdaMax|Nadam|LazyAdam|AMSGrad|LAMB"
    "|Adadelta|Adagrad|AdagradDA|ProximalAdagrad|Adafactor|Ftrl|Momentum|MomentumW|LARSOptimizer"
    "|RMSProp|RMSprop|SGD|AddSign|PowerSign"
)
_TF1_STATE = re.compile(
    rf"/({_TF1_OPTIMIZERS}|adam_[mv]|lamb_[mv]|adafactor_(m|v|vr|vc))(_[0-9]+)?$"  # a slot
    rf"|(^|/)({_TF1_OPTIMIZERS})(_[0-9]+)?/"  # Keras's slots
    r"(iter|iterations|decay|lr|learning_rate|beta_[12]|rho|momentum"
    r"|.*/(m|v|vhat|rms|mg|momentum|accumulator|linear|accum_grad|accum_var))$"
    r"|(^|/)beta[12]_power(_[0-9]+)?$"
    r"|_slot_(m|v|vr|vc)$"  # Mesh TensorFlow's Adafactor
)
_STEP_COUNTERS = {b"iter", b"iterations", b"_iterations"}
_SETTINGS = {
    b"learning_rate",
    b"_learning_rate",
    b"_current_learning_rate",
    b"decay",
    b"_variables",
}
_MODEL_WEIGHTS = b"_trainable_variables"


def optimizer_state(names: Collection[str], graph: Graph | None) -> set[str]:
    """Goes by what the model can reach, as Keras 3 files its weights under the optimizer's keys."""
    state = {name for name in names if _TF1_STATE.search(name)}
    if graph is not None:
        model = _reachable_without_optimizers(graph)
        for (number, _), tensors in tensors_by_attribute(graph, names).items():
            (state.difference_update if number in model else state.update)(tensors)
    return state


def _reachable_without_optimizers(graph: Graph) -> set[int]:
    optimizers = {
        number
        for number, edges in enumerate(graph.edges)
        if graph.nodes[number].slots or (edges.keys() & _STEP_COUNTERS and edges.keys() & _SETTINGS)
    }
    optimizers |= {edges[b"optimizer"] for edges in graph.edges if b"optimizer" in edges}
    seen, pending = {0}, [0]
    while pending:
        number = pending.pop()
        for name, child in graph.edges[number].items():
            is_open = not number or number not in optimizers or name == _MODEL_WEIGHTS
            if is_open and child not in seen:
                seen.add(child)
                pending.append(child)
    return seen
