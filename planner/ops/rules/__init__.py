"""The rules that come with the package. Importing a module registers those in it."""

from planner.ops.rule import RULES
from planner.ops.rules import elementwise, indexing, joining, layers, products, reductions, shapes

__all__ = [
    "RULES",
    "elementwise",
    "indexing",
    "joining",
    "layers",
    "products",
    "reductions",
    "shapes",
]
