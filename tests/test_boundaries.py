"""What one package may know of another. `lint-imports` holds the imports to their direction."""

import ast
from collections import defaultdict
from pathlib import Path

import surestep

SOURCE = Path(surestep.__file__).parent
TREES = {path.relative_to(SOURCE): ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py")}


def is_private(name):
    of_named_tuples = name in ("_asdict", "_fields", "_make", "_replace")
    return name.startswith("_") and not (name.startswith("__") or of_named_tuples)


def package_of(path):
    return path.parts[0].removesuffix(".py")


def is_self(node):
    return ast.unparse(node) in ("self", "cls", "super()")


def private_members(tree):
    """The private methods and attributes that its classes define."""
    for owner in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        yield from (node.name for node in owner.body if isinstance(node, ast.FunctionDef))
        for node in ast.walk(owner):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_self(node.value):
                yield node.attr


def trespasses(trees):
    homes = defaultdict(set)
    for path, tree in trees.items():
        for name in filter(is_private, private_members(tree)):
            homes[name].add(package_of(path))
    for path, tree in trees.items():
        if "torch_private" in path.parts:  # its private names are torch's
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and not is_self(node.value):
                if node.attr in homes and package_of(path) not in homes[node.attr]:
                    yield f"{path.as_posix()}: {ast.unparse(node)}"
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("surestep."):
                _, package, *names = [*node.module.split("."), *(each.name for each in node.names)]
                if package != package_of(path) and any(map(is_private, names)):
                    yield f"{path.as_posix()}: {ast.unparse(node)}"


def test_no_package_reads_the_private_names_of_another():
    assert list(trespasses(TREES)) == []


def test_a_planted_trespass_is_found():
    planted = ast.parse("from surestep.stepper import _window_length\nstepper._core")
    assert (
        len(list(trespasses({Path("stepper.py"): TREES[Path("stepper.py")], Path("loop.py"): planted}))) == 2
    )


def test_only_the_optimizers_own_package_asks_what_kind_one_is():
    kinds = {"Fused", "MasterOptimizer", "MasterWeights", "ZeroRedundancyOptimizer"}
    asking = [
        f"{path.as_posix()}: {ast.unparse(node)}"
        for path, tree in TREES.items()
        if package_of(path) != "optim"
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
        for name in ast.walk(node.args[1])
        if (word := getattr(name, "id", getattr(name, "attr", ""))) in kinds or word.endswith("Adapter")
    ]
    assert asking == []
