"""The handlers for PyTorch's values.

`tensors`, `modules` and `optimizers` have the handlers. `memory` accesses a tensor's data, and
`parameters` names an optimizer's parameters. `optimizer_plan` and `schedulers` are used only to
restore.
"""
