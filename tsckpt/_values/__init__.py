"""The values that a state can hold, and how each is saved and restored.

A state is a tree of containers, with tensors and other values at its leaves. A checkpoint stores it
as named tensors and a tree spec (`tree_spec.py`). `handlers/` has the code for each kind of value.
`saved.py`, `building.py`, `restoring.py` and `read_queue.py` support the handlers in a load.
"""
