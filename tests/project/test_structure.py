"""The package's structure: there are no import cycles, and each class name is unique."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "prompt_lookup"
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
    if path.name not in ("__init__.py", "__main__.py")
}


def imports_of(module):
    """Return a module's imports, including those inside functions."""
    found = set()
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return found & MODULES.keys()


def folder_of(module):
    parts = module.split(".")
    return "core" if parts[1] == "checkout" else parts[1]


def test_no_modules_and_no_folders_import_one_another():
    TopologicalSorter({module: imports_of(module) for module in MODULES}).prepare()
    folders = TopologicalSorter()
    for module in MODULES:
        folders.add(folder_of(module), *{*map(folder_of, imports_of(module))} - {folder_of(module)})
    assert next(folders.static_order()) == "core"


def test_decoder_py_imports_at_most_five_of_our_names_and_all_from_core():
    imports = [
        x for x in ast.walk(MODULES["prompt_lookup.decoder"]) if isinstance(x, ast.ImportFrom)
    ]
    ours = [node for node in imports if node.module.startswith("prompt_lookup")]
    assert sum(len(node.names) for node in ours) <= 5
    assert {folder_of(node.module) for node in ours} == {"core"}


def test_no_two_types_share_a_name():
    nodes = (node for tree in MODULES.values() for node in ast.walk(tree))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]


def test_only_decoder_py_accepts_and_only_one_folder_knows_mlx_lm_s_insides():
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                assert "accepted_path" not in [alias.name for alias in node.names], module
                assert not node.module.startswith("mlx_lm.models") or ".mlx_lm." in module


def test_one_statement_assigns_one_thing():
    """`a, b = b, a` is a swap, and stays."""
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Tuple):
                is_packed = isinstance(node.targets[0], ast.Tuple)
                assert not is_packed or is_swap(node), f"{module}, line {node.lineno}"


def is_swap(node):
    return {*map(ast.unparse, node.targets[0].elts)} == {*map(ast.unparse, node.value.elts)}


def test_only_another_library_s_objects_are_asked_what_they_have():
    nodes = {module: list(ast.walk(tree)) for module, tree in MODULES.items()}
    probing = {
        folder_of(module)
        for module in MODULES
        for node in nodes[module]
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("hasattr", "getattr")
        and ast.unparse(node.args[0]).split(".")[-1] in ("drafter", "sampler", "cache", "runner")
    }
    assert not probing
    functions = (x for each in nodes.values() for x in each if isinstance(x, ast.FunctionDef))
    assert "__getattr__" not in {function.name for function in functions}
