"""Completes the stock Trainer's loading of weights, which only logs what it could not load.

transformers 5 saves many architectures under their original names or layouts. `from_pretrained`
converts those back, but the Trainer's own loading does not.
"""

import copy
import os
import sys
from typing import Any

import torch
import transformers

from tsckpt._api.checkpoint import open as open_checkpoint
from tsckpt._core.errors import InvalidArgumentMismatchError, MismatchError
from tsckpt._core.text import listing


def require_loaded(model: Any, folder: str, result: Any) -> Any:
    """Load the weights that need converting, and raise if the model trains any that are absent.

    `result` is what `load_state_dict` returned for the checkpoint in `folder`. Returns what remains
    of it.
    """
    needs_converting = result.missing_keys and result.unexpected_keys
    if needs_converting and isinstance(model, transformers.PreTrainedModel):
        result = _load_converted(model, folder, result)
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    absent = set(result.missing_keys).difference(unsaved)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    loaded = {id(one) for name, one in parameters.items() if name not in absent}  # or tied to one
    trained = (name for name, one in parameters.items() if one.requires_grad)
    if missing := [name for name in trained if id(parameters[name]) not in loaded]:
        raise _mismatch(folder, missing, list(result.unexpected_keys))
    return result


def require_adapter(model: Any, folder: str) -> None:
    """Raise if a PEFT model's active adapter has weights that the one saved in `folder` lacks."""
    peft: Any = sys.modules.get("peft")
    if peft is None or not isinstance(model, peft.PeftModel):
        return
    name = model.active_adapters[0]
    path = os.path.join(folder, "" if name == "default" else name, "adapter_model.safetensors")
    if os.path.isfile(path):
        own = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        with open_checkpoint(path) as saved:
            if missing := [key for key in own if key not in saved]:
                raise _mismatch(folder, missing, [key for key in saved if key not in own])


def _mismatch(folder: str, missing: list[str], unexpected: list[str]) -> MismatchError:
    reason = f"the checkpoint lacks {listing(missing)}, which the model trains"
    if unexpected:
        reason += f", and the model has no place for {listing(unexpected)}"
    error = InvalidArgumentMismatchError(reason, path=folder)
    error.missing, error.unexpected, error.mismatched = missing, unexpected, []
    return error


def _load_converted(model: Any, folder: str, result: Any) -> Any:
    """Load the weights from a second model that `from_pretrained` makes on the CPU."""
    dtypes = {parameter.dtype for parameter in model.parameters()}
    other, report = type(model).from_pretrained(
        folder,
        config=copy.deepcopy(model.config),
        dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32,  # which rounds none of them
        local_files_only=True,
        output_loading_info=True,
    )
    absent = set(report["missing_keys"])
    found = {name: one for name, one in other.state_dict().items() if name not in absent}
    model.load_state_dict(found, strict=False)
    missing = [name for name in result.missing_keys if name not in found]
    return type(result)(missing, sorted(report["unexpected_keys"]))
