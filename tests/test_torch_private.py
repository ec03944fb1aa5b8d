"""torch's private names stay in the few modules that an upgrade must check."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ("ir", "segmenter", "codegen", "launch", "runtime", "multidevice", "frontend", "shardfuse")
GATHERERS = ("torch_private.py", "torch_symbolic.py")
NAMED_TUPLES = {"_replace", "_asdict", "_fields", "_make"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                yield name


def private_uses(tree, ours):
    """Imports from torch, and attributes that are reached from it or that nothing of ours has."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if path[0] == "torch" and any(map(is_private, path)):
                    yield ".".join(path)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value).split(".")
            is_foreign = owner[0] in ("torch", "dist") or node.attr not in ours
            if is_foreign and owner[-1] not in ("aten", "os", "sys"):
                yield ast.unparse(node)


def test_no_other_module_uses_one():
    paths = {path.resolve() for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    trees = {path: ast.parse(path.read_text()) for path in paths if path.name not in GATHERERS}
    ours = NAMED_TUPLES.union(*map(defined_names, trees.values()))
    assert not [(path, use) for path, tree in trees.items() for use in private_uses(tree, ours)]


@pytest.mark.parametrize(
    "line",
    ["torch._C.f()", "op._schema", "import torch._dynamo", "from torch.utils import _pytree"],
)
def test_a_use_is_found(line):
    assert list(private_uses(ast.parse(line), set()))
