"""What import-linter cannot see: cycles among single modules, and the compiled modules' imports."""

import graphlib
import re
import tomllib
from pathlib import Path

import tsckpt

ROOT = Path(tsckpt.__file__).parents[1]
FROM_IMPORT = re.compile(r"^ *from (tsckpt[\w.]*) c?import (\([^)]*\)|.*)", re.MULTILINE)
PLAIN_IMPORT = re.compile(r"^ *c?import (tsckpt[\w.]*)", re.MULTILINE)
ONLY_FOR_TYPE_CHECKERS = re.compile(r"^if TYPE_CHECKING:\n(?:(?: +.*)?\n)*", re.MULTILINE)
DOCSTRING = re.compile(r'""".*?"""', re.DOTALL)


def imports_in(source, modules):
    """The modules that a source imports when it runs, within functions too."""
    source = ONLY_FOR_TYPE_CHECKERS.sub("", DOCSTRING.sub("", source))
    found = set(PLAIN_IMPORT.findall(source))
    for package, names in FROM_IMPORT.findall(source):
        for name in re.findall(r"(?<!as )\b(?!as\b)\w+", re.sub("#.*", "", names)):
            found.add(f"{package}.{name}" if f"{package}.{name}" in modules else package)
    return found


def sources_by_module():
    """A kernel's source is its .pyx with its .pxd, and is empty in an installed wheel."""
    sources = {}
    for suffix in ".so", ".pyd", ".py", ".pyx":
        for path in (ROOT / "tsckpt").rglob(f"*{suffix}"):
            module = ".".join([*path.parent.relative_to(ROOT).parts, path.name.split(".")[0]])
            is_compiled = suffix in (".so", ".pyd")
            files = [] if is_compiled else filter(Path.exists, [path, path.with_suffix(".pxd")])
            sources[module.removesuffix(".__init__")] = "".join(f.read_text("utf-8") for f in files)
    return sources


def imports_by_module():
    sources = sources_by_module()
    return {module: imports_in(source, sources) for module, source in sources.items()}


def test_every_import_that_runs_is_seen():
    source = '''
""">>> import tsckpt.in_an_example
import tsckpt.in_a_docstring"""
from tsckpt.first import name
if TYPE_CHECKING:
    from tsckpt.typed import One

    from tsckpt.also_typed import Other
else:
    import tsckpt.otherwise

def function():
    from tsckpt.package import (
        late as alias,  # and a comment
        later,
    )
'''
    modules = {"tsckpt.package.late", "tsckpt.package.later"}
    assert imports_in(source, modules) == {"tsckpt.first", "tsckpt.otherwise", *modules}


def test_no_module_imports_itself_by_any_detour():
    imports = imports_by_module()
    assert "tsckpt._formats.npz.reader" in imports["tsckpt._formats.npz.format"]
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, with the cycle


def test_compiled_modules_keep_to_the_layers_too():
    config = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    layers = config["tool"]["importlinter"]["contracts"][0]["layers"]
    depths = {name: depth for depth, names in enumerate(layers) for name in names.split(" | ")}
    depths |= dict.fromkeys(["_copy", "_table"], depths["_kernels"])

    def depth_of(module):
        return depths.get(f"{module}.".split(".")[1], -1)

    assert [
        (module, imported)
        for module, imports in imports_by_module().items()
        for imported in imports
        if imported != "tsckpt" and depth_of(imported) < depth_of(module)
    ] == []


def test_only_one_module_asks_whether_a_save_has_several_ranks():
    asking = [
        module
        for module, source in sources_by_module().items()
        if re.search(r"(ranks|group\)*|self)\.size *(>|==|!=) *1\b", source)
        and module.startswith(
            ("tsckpt._save", "tsckpt._training", "tsckpt._api.saving", "tsckpt._core.collective")
        )
    ]
    assert asking == ["tsckpt._save.pipeline"]
