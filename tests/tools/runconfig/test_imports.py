"""The stages form no circle, counting the imports that import-linter's settings leave out."""

from graphlib import TopologicalSorter

import grimp

PACKAGE = "minimoment.tools.runconfig"


def test_no_circle_even_through_type_checking_or_the_discovery_of_frameworks():
    graph = grimp.build_graph("minimoment", exclude_type_checking_imports=False, cache_dir=None)
    modules = graph.find_descendants(PACKAGE) | {PACKAGE}
    imports = {name: graph.find_modules_directly_imported_by(name) & modules for name in modules}
    imports[f"{PACKAGE}.frameworks"] |= graph.find_children(f"{PACKAGE}.frameworks")
    order = list(TopologicalSorter(imports).static_order())  # It raises CycleError at a circle.
    assert order.index(f"{PACKAGE}.frameworks.swift") < order.index(f"{PACKAGE}.merge.resolution")
