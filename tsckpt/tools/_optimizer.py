"""Tells an optimizer's state from the model's."""

import re
from collections.abc import Collection

from tsckpt._formats.tensorflow.object_graph import Graph
from tsckpt._values.structure import Branch, Structure, without
from tsckpt.tools._surgery import tensors_by_attribute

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
    r"|/\.OPTIMIZER_SLOT/"  # and TensorFlow 2's keys, where their graph has been lost
    r"|(^|/)optimizer/(iter|_?iterations|_?learning_rate|decay|beta_[12]|_variables/[0-9]+)(/|$)"
)
_PYTORCH_OPTIMIZER = r"(\w+_)?opt(im(izer)?s?)?(_\w+)?"
_PYTORCH_SLOT = (
    "step|(max_)?exp_avg(_sq)?|momentum_buffer|square_avg|grad_avg|sum|exp_inf|acc_delta"
)
_PYTORCH_STATE_NAME = re.compile(
    rf"(^|[/.]){_PYTORCH_OPTIMIZER}([/.][0-9]+)?[/.]state([/.].*)?[/.]({_PYTORCH_SLOT})($|[/.])"
    rf"|(^|/)state/[0-9]+/({_PYTORCH_SLOT})$"
    r"|(^|[/.])param_groups[/.][0-9]+[/.]"
)
_STEP_COUNTERS = {b"iterations", b"_iterations"}
# All that an older Keras optimizer holds, if it has no slots.
_SETTINGS = {b"iter", b"learning_rate", b"decay", b"momentum", b"rho", b"beta_1", b"beta_2"}
_MODEL_WEIGHTS = b"_trainable_variables"


def optimizer_state(names: Collection[str], graph: Graph | None) -> set[str]:
    """Goes by what the model can reach, as Keras 3 files its weights under the optimizer's keys."""
    state = {name for name in names if _STATE_NAME.search(name)}
    if graph is not None:
        model = _reachable_without_optimizers(graph)
        for (number, _), tensors in tensors_by_attribute(graph, names).items():
            (state.difference_update if number in model else state.update)(tensors)
    return state


def without_pytorch_optimizers(root: Branch) -> Branch:
    """A container that is named as an optimizer and holds one goes too, with its master weights."""

    def is_dropped(node: Structure, path: str) -> bool:
        is_named = re.fullmatch(_PYTORCH_OPTIMIZER, path.rpartition("/")[2])
        return _has_pytorch_optimizer(node) if is_named else _is_pytorch_optimizer(node)

    return Branch() if _is_pytorch_optimizer(root) else without(root, is_dropped)


def pytorch_optimizer_state(names: Collection[str]) -> set[str]:
    """For a checkpoint whose structure shows no optimizer."""
    return set(filter(_PYTORCH_STATE_NAME.search, names))


def _is_pytorch_optimizer(node: Structure) -> bool:
    """DCP drops a container that is empty, as the state of plain SGD is."""
    if not isinstance(node, Branch) or not isinstance(node.children.get("param_groups"), Branch):
        return False
    return "state" in node.children or len(node.children) == 1


def _has_pytorch_optimizer(node: Structure) -> bool:
    children = node.children.values() if isinstance(node, Branch) else ()
    return _is_pytorch_optimizer(node) or any(map(_has_pytorch_optimizer, children))


def weights_filed_under_optimizers(names: Collection[str]) -> set[str]:
    return {name for name in names if f"/{_MODEL_WEIGHTS.decode()}/" in name}


def _is_optimizer(graph: Graph, number: int) -> bool:
    """A counter and a rate are no proof, since a model may have its own."""
    names = graph.edges[number].keys()
    is_keras = b"_variables" in names and not names.isdisjoint(_STEP_COUNTERS)
    return bool(graph.nodes[number].slots) or is_keras or {b"iter", b"decay"} <= names <= _SETTINGS


def _reachable_without_optimizers(graph: Graph) -> set[int]:
    optimizers = {number for number in range(len(graph.nodes)) if _is_optimizer(graph, number)}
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
