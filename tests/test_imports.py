"""`make check` enforces the order of packages. This covers the modules within one."""

from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("patchkit", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # A cycle raises CycleError, which lists its modules.
    assert order.index("patchkit.patch.edits") < order.index("patchkit.api.compute")
