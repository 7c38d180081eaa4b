"""Every import points down the layers of docs/architecture.md, also inside functions and type-checking blocks."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
CORE_LAYERS = (
    "matio geometry domain evaluation optimize dose delivery case protocols learn sites planning runner training "
    "simulate"
)
PLUGIN_LAYERS = "reports results api review matrad gui cli __main__"
LAYERS = [
    "kbp_core",  # the modules at the top of the package: errors, diagnostics, files, ...
    *(f"kbp_core.{name}" for name in CORE_LAYERS.split()),
    "matrad_bridge",
    "kbp_plugin",
    *(f"kbp_plugin.{name}" for name in PLUGIN_LAYERS.split()),
]
# kbp_plugin/__init__.py exports the API lazily, and so imports upwards by design.
FACADE = "kbp_plugin"
MODULE_PATHS = {
    ".".join(path.relative_to(directory.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for directory in (ROOT / "kbp_core", ROOT / "matrad_bridge", ROOT / "plugin" / "kbp_plugin")
    for path in directory.rglob("*.py")
}
TREES = {module: ast.parse(path.read_text("utf-8")) for module, path in MODULE_PATHS.items()}
FORBIDDEN_LIBRARIES = {
    "kbp_core": {"kbp_samples", "oct2py", "PyQt5", "typer", "rich", "pickle"},
    "matrad_bridge": {"PyQt5", "typer", "rich", "pickle"},
    "kbp_plugin": {"oct2py", "pickle"},
}


def get_layer_index(module):
    return max(index for index, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}."))


def list_imports(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in TREES else node.module for name in names)


def build_import_graph():
    return {module: {*list_imports(module)} & TREES.keys() for module in TREES if module != FACADE}


def test_every_package_has_a_layer():
    packages = {module for module, path in MODULE_PATHS.items() if path.name == "__init__.py"}
    plugin_modules = {module for module in TREES if module.startswith("kbp_plugin.")}
    assert {module for module in packages | plugin_modules if module.count(".") == 1} <= {*LAYERS}


def test_imports_point_down_the_layers():
    upward_imports = [
        f"{module} imports {imported}"
        for module, imports in build_import_graph().items()
        for imported in sorted(imports)
        if get_layer_index(imported) > get_layer_index(module)
    ]
    assert not upward_imports, "\n".join(upward_imports)


def test_modules_form_no_import_cycle():
    assert len(list(graphlib.TopologicalSorter(build_import_graph()).static_order())) == len(TREES)


@pytest.mark.parametrize("package", FORBIDDEN_LIBRARIES)
def test_package_avoids_forbidden_libraries(package):
    for module in (module for module in TREES if module.split(".")[0] == package):
        assert not {name.split(".")[0] for name in list_imports(module)} & FORBIDDEN_LIBRARIES[package], (
            module
        )


def test_class_names_are_unique():
    counts = Counter(
        node.name.lstrip("_")
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in counts.items() if count > 1] == []
