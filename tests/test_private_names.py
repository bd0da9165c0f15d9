"""What torch and JAX do not promise to keep stands in a few files, and may be gone."""

import ast
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.integration import processes

SOURCE = Path(__file__).parents[1] / "src/ogive"
HOMES = {"frameworks/torch/private.py", "frameworks/jax/private.py", "torch/backend/private.py"}
HOMES |= {"spellings/private.py"}
# Of Python itself, llvmlite and pandas.
OTHERS = {"_replace", "_fields", "_asdict", "_make", "_getframe", "_at_fork_reinit"}
OTHERS |= {"_dispose", "_mask"}
# Internal, although they begin with no underscore.
INTERNAL = {"module_context", "jet_rules", "shape_env", "fake_mode", "has_hint", "tensor_tracker"}
PATH = re.compile(r"(torch|jax|jaxlib)(\.\w+)*[.:]_[a-zA-Z]\S*")


def own_names(trees):
    nodes = [node for tree in trees for node in ast.walk(tree)]
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return defined | {getattr(node, "attr", None) or getattr(node, "id", None) for node in stored}


def private_names(tree, own):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(PATH.fullmatch, (prefix + each.name for each in node.names))
        elif isinstance(node, ast.Constant) and PATH.fullmatch(str(node.value)):
            yield node.value
        elif isinstance(node, ast.Attribute):
            is_foreign = re.match("_[a-zA-Z]", node.attr) and node.attr not in own | OTHERS
            if is_foreign or node.attr in INTERNAL or PATH.fullmatch(ast.unparse(node)):
                yield node.attr


def test_only_four_files_use_private_names():
    trees = {
        path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
        for path in SOURCE.rglob("*.py")
    }
    own = own_names(tree for name, tree in trees.items() if name not in HOMES)
    found = {name: set(private_names(tree, own)) for name, tree in trees.items()}
    assert {name: names for name, names in found.items() if names and name not in HOMES} == {}
    assert all(found[name] for name in HOMES)


@pytest.mark.parametrize(
    "code",
    [
        "from torch._C import x",
        "from torch.utils import _pytree",
        "import jax._src.core",
        "torch._own(x)",
        "tensor._version",
        "ctx.module_context",
        "'torch._dynamo' in sys.modules",
    ],
)
def test_the_search_finds(code):
    assert list(private_names(ast.parse(code), {"_own"}))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="each case runs in a fork")
@pytest.mark.parametrize("which", ["all", pytest.param("each", marks=pytest.mark.slow)])
def test_calls_stay_right_when_torch_lacks_private_names(which):
    processes.script("without_private_names", which)


def test_jax_without_its_internals_gets_no_kernels():
    from ogive.frameworks.jax import private

    for ctx in SimpleNamespace(), SimpleNamespace(module_context=SimpleNamespace()):
        assert not private.can_call_kernels(ctx)
        assert private.is_shared(ctx)
