"""Fails if the source's modules import each other in a circle, even only for their types."""

import graphlib
import sys

import grimp

graph = grimp.build_graph("onceward", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit(f"These import each other: {' -> '.join(reversed(error.args[1]))}")
