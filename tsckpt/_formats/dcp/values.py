"""The values in a distributed checkpoint that are no tensors. Each is a `torch.save` of its own."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from tsckpt._core.errors import CheckpointError, Subject, without_frames
from tsckpt._core.selection import Region
from tsckpt._formats.dcp.metadata import Place
from tsckpt._formats.pytorch.allowance import Allowance, refusing
from tsckpt._formats.pytorch.files import Saved
from tsckpt._formats.pytorch.payload import ViewPayload
from tsckpt._formats.pytorch.tensors import View
from tsckpt._formats.pytorch.walking import Walk
from tsckpt._transfer import reading
from tsckpt._transfer.workers import ONE_THREAD
from tsckpt._values import leaf_types
from tsckpt._values.tree_spec import Branch, Constant, TreeSpec, tensor_name


class Values:
    """Reads them all. A tensor within one, as in a tuple, becomes a constant too."""

    def __init__(
        self,
        path: str,
        places: Mapping[str, Place | None],
        read_saved: Callable[[Place | None, Subject], Saved],
    ) -> None:
        self.nodes: dict[str, TreeSpec] = {}
        self.problems: list[CheckpointError] = []  # of those that are None in `nodes`
        self._path, self._allowance = path, Allowance(0)
        self._walk, counted = Walk(self._allowance), set()
        for name, place in places.items():
            try:
                saved = read_saved(place, Subject(tensor=name))
                if place is not None and place not in counted:
                    counted.add(place)
                    self._allowance.add(place.size)
                with refusing(path):
                    self._allowance.spend(saved.pickle_bytes)
                    self.nodes[name] = self._read(self._walk.node(saved.root, name, 1), saved)
            except CheckpointError as error:
                self.nodes[name] = Constant(None)
                self.problems.append(without_frames(error))

    def notes(self) -> list[str]:
        return self._walk.notes()

    def _read(self, node: TreeSpec, saved: Saved) -> TreeSpec:
        if isinstance(node, Branch):
            return replace(
                node, children={k: self._read(c, saved) for k, c in node.children.items()}
            )
        if isinstance(node, Constant):
            return node
        view = self._walk.tensors[name := tensor_name(node, None)]
        if not isinstance(view, View):
            return self._walk.lost(name, "it is a tensor of a kind that tsckpt does not read")
        payload = ViewPayload(view, saved, Subject(tensor=name), self._path)
        self._allowance.spend(math.prod(view.shape) * view.dtype.itemsize)
        array = np.empty(view.shape, view.dtype.numpy)
        if array.size:
            reading.run(payload.read(Region.whole(array), True), True, ONE_THREAD)
        return Constant(array, leaf_types.TORCH)
