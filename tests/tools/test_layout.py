"""Imports and includes point one way, and only `_paddle` uses what Paddle keeps private."""

import ast
import functools
import graphlib
import importlib.util
import os
import re
from collections import defaultdict

import paddle
import pytest
from support import ROOT

from paddle_moe.build._stamp import read_sources

# A part may use the parts in its own row and in later rows, as long as there is no cycle.
PYTHON_LEVELS = [
    ["integrations"],
    ["layers"],
    ["checkpoints"],
    ["distributed"],
    ["ops"],
    ["build", "_formats"],
    ["_paddle"],
]
NATIVE_LEVELS = [
    ["ops"],
    ["moe"],
    ["binding"],
    ["kernels/instances"],
    ["kernels/gemm", "kernels/decode", "kernels/routing", "kernels/rows", "kernels/cpu"],
    ["kernels/formats"],
    ["kernels/arch", "kernels/common"],
]
PADDLE_HEADER = re.compile(r"(paddle|pybind11)/|Python\.h")
PADDLE_INTERNALS = re.compile(r"paddle\.(base|fluid|pir|framework\.core|(.*\.)?_[^_])")
CALL_STACK = re.compile(
    r"sys\._getframe|inspect\.(currentframe|stack|getouterframes)|traceback\.\w+_stack"
)


def modules_in(folder):
    """The syntax tree of each module, by its dotted name. A package's name ends in __init__."""
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_bytes())
        for path in sorted((ROOT / folder).rglob("*.py"))
    }


def imported_names(module, tree):
    """Yields each name that an import binds, wherever it stands, and what it stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.asname or each.name, each.name) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            yield from ((each.asname or each.name, f"{source}.{each.name}") for each in node.names)


def imports(modules):
    """The pairs of a module and another of these that it imports."""
    pairs = set()
    for module, tree in modules.items():
        for _, name in imported_names(module, tree):
            holder = name.rpartition(".")[0]
            candidates = name, f"{name}.__init__", holder, f"{holder}.__init__"
            if found := next((each for each in candidates if each in modules), None):
                pairs.add((module, found))
    return pairs


def includes(sources):
    """The pairs of a native file and a header that it includes, ours or not."""
    pairs = set()
    for file, text in sources.items():
        for header in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', text.decode(), re.MULTILINE):
            beside = os.path.normpath(os.path.join(os.path.dirname(file), header))
            pairs.add((file, beside if beside in sources else header))
    return pairs


def cycle_in(pairs):
    graph = graphlib.TopologicalSorter()
    for user, used in sorted(pairs):
        if user != used:
            graph.add(used, user)
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return [f"cycle: {' → '.join(error.args[1])}"]
    return []


def wrong_directions(pairs, part_of, levels):
    level = {part: number for number, row in enumerate(levels) for part in row}
    between_parts = defaultdict(list)
    for user, used in sorted(pairs):
        between_parts[part_of(user), part_of(used)].append(f"{user} uses {used}")
    upward = [
        use
        for (user, used), uses in between_parts.items()
        if user in level and used in level and level[user] > level[used]
        for use in uses
    ]
    return upward + cycle_in(pairs) + cycle_in(between_parts)


def python_part(module):
    return module.split(".")[1]


def native_part(file):
    return "/".join(file.split("/")[: 2 if file.startswith("kernels/") else 1])


@functools.cache
def private_members():
    layer = paddle.nn.Linear(1, 1)
    optimizer = paddle.optimizer.SGD(parameters=layer.parameters())
    objects = paddle.nn.Layer(), layer.weight, optimizer, paddle.nn.ClipGradByGlobalNorm(1)
    return {name for each in objects for name in dir(each) if re.match("_[^_]", name)}


def private_uses(module, tree):
    """Paddle's internal modules, the private members of its objects, and the call stack."""
    members = private_members() | {"f_back", "f_locals"}
    imported = list(imported_names(module, tree))
    paths, meanings, found = {path for _, path in imported}, dict(imported), set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name):
                first, _, rest = ast.unparse(node).partition(".")
                paths.add(f"{meanings.get(first, first)}.{rest}")
                found |= {name} & members
            case ast.Call(func=ast.Name("getattr" | "hasattr" | "setattr")):
                found |= {
                    each.value for each in node.args if isinstance(each, ast.Constant)
                } & members
            case ast.ClassDef(bases=[_, *_]):
                found |= {getattr(each, "name", None) for each in node.body} & members
    found |= {path for path in paths if PADDLE_INTERNALS.match(path) or CALL_STACK.match(path)}
    return sorted(found)


def assert_none(faults):
    assert not faults, "\n".join(faults)


def test_imports_point_one_way():
    pairs = imports(modules_in("paddle_moe"))
    assert {part for row in PYTHON_LEVELS for part in row} <= {python_part(to) for _, to in pairs}
    # Commands use the package's public names. The check of cycles between modules covers those.
    inner = {(user, used) for user, used in pairs if used != "paddle_moe.__init__"}
    assert_none(cycle_in(pairs))
    assert_none(wrong_directions(inner, python_part, PYTHON_LEVELS))


def test_includes_point_one_way():
    sources = read_sources()
    assert set(map(native_part, sources)) <= {part for row in NATIVE_LEVELS for part in row}
    ours = {(file, header) for file, header in includes(sources) if header in sources}
    assert_none(wrong_directions(ours, native_part, NATIVE_LEVELS))


def test_kernels_include_no_paddle_header():
    users = {file for file, header in includes(read_sources()) if PADDLE_HEADER.match(header)}
    assert users
    assert_none([file for file in users if file.startswith("kernels/")])


def test_no_test_imports_another_test():
    assert_none(
        [
            f"{module} imports {name}"
            for module, tree in modules_in("tests").items()
            for _, name in imported_names(module, tree)
            if any(part.startswith("test_") for part in name.split("."))
        ]
    )


def test_only_one_package_uses_paddles_private_names_and_the_call_stack():
    assert_none(
        [
            f"{module} uses {found}"
            for module, tree in modules_in("paddle_moe").items()
            if python_part(module) != "_paddle" and (found := private_uses(module, tree))
        ]
    )


@pytest.mark.parametrize(
    ("headers", "faults"),
    [
        ({"ops/a.h": "moe/b.h", "moe/b.h": "vector"}, []),
        ({"ops/a.h": "vector", "moe/b.h": "../ops/a.h"}, ["moe/b.h uses ops/a.h"]),
        ({"moe/a.h": "b.h", "moe/b.h": "moe/a.h"}, ["cycle: moe/b.h → moe/a.h → moe/b.h"]),
        (
            {
                "kernels/gemm/a.h": "kernels/rows/b.h",
                "kernels/rows/b.h": "kernels/gemm/c.h",
                "kernels/gemm/c.h": "vector",
            },
            ["cycle: kernels/rows → kernels/gemm → kernels/rows"],
        ),
    ],
    ids=["downward", "upward", "files", "folders"],
)
def test_a_wrong_include_is_noticed(headers, faults):
    sources = {file: f'#include "{header}"'.encode() for file, header in headers.items()}
    ours = {pair for pair in includes(sources) if pair[1] in sources}
    assert wrong_directions(ours, native_part, NATIVE_LEVELS) == faults


def test_an_import_inside_a_function_is_noticed():
    texts = {"p.layers.__init__": "", "p.ops.a": "def f():\n from ..layers import Layer"}
    pairs = imports({module: ast.parse(text) for module, text in texts.items()})
    faults = wrong_directions(pairs, python_part, PYTHON_LEVELS)
    assert faults == ["p.ops.a uses p.layers.__init__"]


@pytest.mark.parametrize(
    "text",
    [
        "from paddle import _C_ops",
        "import paddle as p; p.base.core",
        "x._share_buffer_to(y)",
        "getattr(layer, '_sub_layers')",
        "class Ours(Layer):\n def _to_impl(self): pass",
        "from sys import _getframe",
        "import inspect; inspect.stack()",
    ],
)
def test_a_private_use_is_noticed(text):
    assert private_uses("paddle_moe.layers.a", ast.parse(text))
