"""What the `tsckpt` commands do, as functions, for every format that `tsckpt.open` reads.

Tensors of numbers pass through in portions, so memory does not grow with their size.
"""

from tsckpt.tools._average import average
from tsckpt.tools._changes import Change
from tsckpt.tools._convert import Conversion, convert
from tsckpt.tools._diff import Difference, diff
from tsckpt.tools._ls import Listing, TensorInfo, ls
from tsckpt.tools._show import Summary, show
from tsckpt.tools._verdict import Verdict
from tsckpt.tools._verify import verify

__all__ = [
    "Change",
    "Conversion",
    "Difference",
    "Listing",
    "Summary",
    "TensorInfo",
    "Verdict",
    "average",
    "convert",
    "diff",
    "ls",
    "show",
    "verify",
]
