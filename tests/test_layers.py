"""What import-linter cannot see: cycles among single modules, and the compiled modules' imports."""

import graphlib
import re
from pathlib import Path

import tsckpt

ROOT = Path(tsckpt.__file__).parents[1]
IMPORT = re.compile(r"^ *from (tsckpt[\w.]*) c?import (\([^)]*\)|.*)", re.MULTILINE)


def imports_by_module():
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for pattern in ("*.py", "*.pyi", "*.pyx")  # an installed wheel has only a kernel's stub
        for path in (ROOT / "tsckpt").rglob(pattern)
    }
    found = {module: set() for module in files}
    for module, path in files.items():
        for package, names in IMPORT.findall(path.read_text("utf-8").split("if TYPE_CHECKING")[0]):
            for name in re.findall(r"(?<!as )\b(?!as\b)\w+", names.split("#")[0]):
                found[module].add(f"{package}.{name}" if f"{package}.{name}" in files else package)
    return found


def test_no_module_imports_itself_by_any_detour():
    """Imports within functions count too."""
    imports = imports_by_module()
    assert "tsckpt._save.write" in imports["tsckpt._api.saving"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, with the cycle
