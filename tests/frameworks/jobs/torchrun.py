"""`torchrun`, on loopback."""

import loopback  # noqa: F401
from torch.distributed import run

run.main()
