"""Programs as data: values, ops, loop transforms, meshes and layouts."""

from shardfuse.ir.guard import StatementGuard

__all__ = ["StatementGuard"]
