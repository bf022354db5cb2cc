"""Show each definition on the docs site as it is written. nbdev calls this on every notebook (see pyproject.toml).

nbdev's own pages give a signature alone, with its types expanded past reading, and the notebooks teach by their code.
"""

import ast
from collections.abc import Iterator
from typing import Any

from fastcore.nbio import mk_cell
from nbdev.process import Processor


def _heading(definitions: list[ast.FunctionDef | ast.ClassDef]) -> str:
    """The public names of one cell, with the anchors that nbdev's links expect for them and their methods."""
    names = [definition.name for definition in definitions]
    methods = [
        f"{owner.name}.{method.name}"
        for owner in definitions
        for method in owner.body
        if isinstance(method, ast.FunctionDef) and not method.name.startswith("_")
    ]
    anchors = "".join(f"[]{{#{name.lower()}}}" for name in names[1:] + methods)
    return f"### {', '.join(names)} {{#{names[0].lower()}}}\n\n{anchors}"


def _shown(cell: Any) -> Iterator[Any]:
    if getattr(cell, "has_sd", False):  # nbdev's signature
        return
    if not cell.get("source") or not cell.directives_.keys() & {"export", "exporti"}:
        if "default_exp" not in cell.directives_:
            yield cell
        return
    nodes = ast.parse(cell.source).body
    definitions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    if public := [definition for definition in definitions if not definition.name.startswith("_")]:
        yield mk_cell(_heading(public), cell_type="markdown")
    if not any(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes):
        yield cell


class ListDefinitions(Processor):
    """Put each exported cell, but for the imports, in place of its signatures."""

    def begin(self) -> None:
        self.nb.cells = [shown for cell in self.nb.cells for shown in _shown(cell)]

    def cell(self, cell: Any) -> None:
        """With no `doc_host`, nbdev's links start with three slashes on Python 3.15, whose `urljoin` keeps them."""
        if cell.cell_type == "markdown":
            cell.source = cell.source.replace("](///", "](/")
