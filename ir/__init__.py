"""Programs as data: values, ops, loop transforms, meshes and layouts."""

from shardfuse.ir.graph.statement_guard import StatementGuard

__all__ = ["StatementGuard"]
