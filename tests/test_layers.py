"""Imports go one way. Those in functions and under ``TYPE_CHECKING`` count like any other."""

import ast
import graphlib

import pytest

from tests.support import ROOT

PACKAGE = "dask_torch_data"

# A part of the package may import from itself and from the lines below its own.
LAYERS = """
    __init__
    _cli
    _launch embedding integrations testing training
    _loader _writer
    _samplers
    _dataset
    _html _catalog
    _read
    _sources
    _stores
    _graph _order _progress
    _cluster
    _compat
    _shipped
    _indexing _context
    _arguments _config _shipping _stats
    _templates
    _errors _platform _process
"""
EXCEPTIONS = {
    # It is shipped as source, and raises the error of the installed package if there is one.
    "_shipped.server.shards": {"__init__"},
}
DEPTH = {part: depth for depth, line in enumerate(LAYERS.split("\n")) for part in line.split()}


def name_of(path):
    parts = path.relative_to(ROOT / PACKAGE).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


TREES = {name_of(path): ast.parse(path.read_text()) for path in (ROOT / PACKAGE).rglob("*.py")}


def imports_in(tree):
    """Yield each name that is bound by an import, with the full name of what it is bound to."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import cannot be shipped to the cluster"
            for alias in node.names:
                yield alias.asname or alias.name, f"{node.module}.{alias.name}"


def module_of(full_name):
    """Return one of `TREES`, or the name of a library."""
    top, *parts = full_name.split(".")
    if top != PACKAGE:
        return top
    prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((prefix for prefix in prefixes if prefix in TREES), "__init__")


def packages_around(module):
    return {other for other in TREES if module.startswith(f"{other}.")}


def imported_by(module):
    """Importing a module also runs the packages around it, unless they are already running."""
    named = {module_of(full_name) for _, full_name in imports_in(TREES[module])}
    around = set().union(*map(packages_around, named))
    return named | (around - packages_around(module) - {module})


IMPORTS = {module: imported_by(module) - EXCEPTIONS.get(module, set()) for module in TREES}


def chains_from(*modules):
    """Return everything that these modules import, even indirectly, and by which way."""
    chains, queue = {module: module for module in modules}, list(modules)
    for module in queue:
        for other in sorted(IMPORTS.get(module, set()) - chains.keys()):
            chains[other] = f"{chains[module]} -> {other}"
            queue.append(other)
    return chains


def chains_to(libraries, *modules):
    chains = chains_from(*modules)
    return [chains[library] for library in libraries if library in chains]


def uses_torch(module):
    return "torch" in IMPORTS.get(module, ())


def part_of(module):
    return module.partition(".")[0]


def test_hidden_imports_are_seen():
    source = (
        "if TYPE_CHECKING:\n    from dask_torch_data._read import follower\n"
        "def function():\n    import dask_torch_data._sources.source, torch.utils\n"
        "    from dask_torch_data import DaskDataset\n"
    )
    found = {module_of(full_name) for _, full_name in imports_in(ast.parse(source))}
    assert found == {"_read.follower", "_sources.source", "torch", "__init__"}
    assert len(chains_to(["torch", "dask", "distributed"], "_dataset")) == 3


def test_every_exception_is_still_needed():
    assert [name for name, others in EXCEPTIONS.items() if not others <= imported_by(name)] == []


def test_every_part_has_a_layer():
    assert set(map(part_of, TREES)) - DEPTH.keys() == set()


def test_imports_point_downwards():
    wrong = [
        f"{module} -> {other}"
        for module in TREES
        for other in IMPORTS[module] & TREES.keys()
        if part_of(other) != part_of(module) and DEPTH[part_of(other)] <= DEPTH[part_of(module)]
    ]
    assert wrong == []


def test_there_is_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()  # raises an error that lists the cycle


@pytest.mark.parametrize("name", ["_order.steps", "_order.hashing", "_order.mixture"])
def test_orders_know_no_dask(name):
    assert name in TREES
    assert chains_to(["dask", "distributed"], name) == []


def test_the_row_reader_knows_no_torch():
    assert chains_to(["torch"], "_sources.row_reader", "_sources") == []


def test_samplers_do_not_know_where_rows_are():
    wrong = [
        f"{module} -> {other}"
        for module in TREES
        for other in IMPORTS[module]
        if part_of(module) == "_samplers"
        if part_of(other) in ("_stores", "_cluster")
    ]
    assert wrong == []


def shipped_modules():
    """Yield the servers, and the module of each function that is named in a call of ByValue."""
    yield from (module for module in TREES if part_of(module) == "_shipped")
    for module, tree in TREES.items():
        names = {node.name: f"{PACKAGE}.{module}" for node in tree.body if hasattr(node, "name")}
        names.update(imports_in(tree))
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
        for call in (call for call in calls if ast.unparse(call.func).endswith("ByValue")):
            first = ast.unparse(call.args[0]).partition(".")[0]
            if first in names:
                yield module_of(names[first])


def test_what_is_shipped_to_the_cluster_needs_no_torch():
    shipped = set(shipped_modules())
    assert {
        "_shipped.server.worker",
        "_shipped.launch.task",
        "_shipped.server.reading",
        "_shipped.server.shards",
    } <= shipped
    users = [module for module in chains_from(*shipped, "testing") if uses_torch(module)]
    assert sorted(users) == ["_shipped.launch.rank", "_shipped.launch.store"]  # run as programs
    assert "_shipped.launch.store" not in chains_from(*shipped - {"_shipped.launch.store"})
    statements = TREES["_shipped.launch.rank"].body
    at_once = ast.Module([one for one in statements if not isinstance(one, ast.FunctionDef)], [])
    assert "torch" not in {module_of(full_name) for _, full_name in imports_in(at_once)}
