"""The `tsckpt` commands as functions. They read every format that `tsckpt.open` does.

Numeric tensors are processed a block at a time, so memory does not grow with their size.
"""

from tsckpt.tools._compare.diff import Difference, diff
from tsckpt.tools._compare.values import Change
from tsckpt.tools._inspect.ls import Listing, TensorInfo, ls
from tsckpt.tools._inspect.show import Summary, show
from tsckpt.tools._rewrite.average import average
from tsckpt.tools._rewrite.convert import convert
from tsckpt.tools._rewrite.output import Conversion
from tsckpt.tools._runs.cp import Copied, cp
from tsckpt.tools._runs.steps import Run, StepInfo, pin, rm, steps
from tsckpt.tools._verify.verify import Verdict, verify

__all__ = [
    "Change",
    "Conversion",
    "Copied",
    "Difference",
    "Listing",
    "Run",
    "StepInfo",
    "Summary",
    "TensorInfo",
    "Verdict",
    "average",
    "convert",
    "cp",
    "diff",
    "ls",
    "pin",
    "rm",
    "show",
    "steps",
    "verify",
]
