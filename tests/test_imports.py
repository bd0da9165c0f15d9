"""Imports point down the table in docs/architecture.md, also those inside functions."""

import ast
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src/ogive"
LEVELS = [
    ["memo", "_extras"],
    ["graph"],
    ["lowering"],
    ["targets"],
    ["frameworks"],
    ["formulas"],
    ["math"],
    ["catalogue"],
    ["spellings"],
    ["statistics", "plotting", "keras"],
    ["__init__"],
    ["layers"],
    ["_jax_layers", "_jax_stack"],
    ["torch", "flax", "linen", "equinox"],
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}
# Calls that come from outside, long after the import.
CALLBACKS = {
    ("formulas/activation.py", "spellings"),  # a library's tables load when a function needs them
    ("formulas/saving.py", "keras"),  # Keras asks a function itself for its config
    ("frameworks/torch/export.py", "catalogue"),  # an export looks for the functions that torch has
    ("frameworks/torch/standard.py", "catalogue"),
}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *rest in ((prefix + each.name).split(".") for each in node.names):
                if package == "ogive":
                    yield rest[0] if rest and rest[0] in LEVEL else "__init__"


def test_imports_point_down():
    upward = set()
    for path in SOURCE.rglob("*.py"):
        own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        upward |= {
            (path.relative_to(SOURCE).as_posix(), part)
            for part in imported_parts(path)
            if part != own and LEVEL[part] >= LEVEL[own]
        }
    assert upward == CALLBACKS
