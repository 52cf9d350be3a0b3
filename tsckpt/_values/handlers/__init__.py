"""One handler for each kind of value that a state can hold. `base.Handler` is their interface.

No handler imports its framework. If a value belongs to one, the program has imported it already, so
handlers find it in `sys.modules`.
"""

from tsckpt._values.handlers.base import Registry, TensorHandler
from tsckpt._values.handlers.containers import Mappings, Sequences
from tsckpt._values.handlers.jax import JaxArrays, JaxNodes, JaxVariables
from tsckpt._values.handlers.numpy_arrays import NumpyArrays, Pieces, TensorflowTensors
from tsckpt._values.handlers.objects import (
    NumpyGenerators,
    NumpyRandomStates,
    Objects,
    PythonGenerators,
)
from tsckpt._values.handlers.omegaconf import Configs
from tsckpt._values.handlers.plain import Enums, Functions, NumpyDtypes, Scalars
from tsckpt._values.handlers.pytorch.modules import Modules
from tsckpt._values.handlers.pytorch.optimizers import OptimizerStates, TrainingObjects
from tsckpt._values.handlers.pytorch.rng import RngStates
from tsckpt._values.handlers.pytorch.tensors import (
    DtypesAndDevices,
    Generators,
    SparseTensors,
    Tensors,
)
from tsckpt._values.handlers.records import Dataclasses, NamedTuples, Namespaces

# A value goes to the first handler that accepts it.
HANDLERS = Registry(
    [
        Tensors(),  # first only for speed
        # Having `state_dict()` takes precedence over any base class.
        *(Modules(), RngStates(), TrainingObjects(), Objects(), OptimizerStates()),
        *(Enums(), Scalars(), NumpyDtypes(), DtypesAndDevices()),
        *(NumpyArrays(), Pieces(), SparseTensors(), JaxArrays()),
        # A class that is registered with JAX is unpacked as JAX does it.
        *(NamedTuples(), JaxVariables(), JaxNodes(), Configs(), Mappings()),
        *(TensorflowTensors(), TensorHandler()),
        *(Dataclasses(), Namespaces(), Sequences()),
        *(Generators(), NumpyGenerators(), NumpyRandomStates(), PythonGenerators()),
        Functions(),
    ],
    fallback=TensorHandler(),
)
