"""The compiled modules, apart from `tsckpt._copy` and `tsckpt._table`."""

import importlib.util
import os

if importlib.util.find_spec("tsckpt._copy") is None:
    raise ImportError(
        f"the kernels in {os.path.dirname(__file__)} are not built. Run `pip install --editable .` "
        "in the checkout, or if tsckpt is installed already, start Python in another folder."
    )
