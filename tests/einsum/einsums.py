"""Random einsums, and numpy's answers."""

import numpy as np

from tests.support import problems

EQUATIONS = [
    *("ij,jk->ik", "ij,jk", "bij,bjk->bki", "ij,ij->ij", "ij,j", "i,i", "i,j", "ij,k->k", "jA,Ai"),
    *("ij->ji", "ji", "ij->i", "ij->", "ii", "ii->i", "iji,j->i", "iii->i", "ij,jk,k->i", ",i"),
    *("...j,jk", "...i,...i->...", "i...,...->...i", "...,..."),
]
DTYPES = ["float32"] * 3 + ["float64", "int64", "int8", "bool", "complex64", "bfloat16"]


def problem(rng, most=6):
    """An equation, its operands' layouts, and a layout for the result or None."""
    equation, mesh = rng.choice(EQUATIONS), problems.mesh(rng, most)
    choices = rng.choice([[4, 6, 12], [2, 3, 4, 5, 7] * 4 + [0, 1]])
    lengths = {index: rng.choice(choices) for index in "Abijk01"}
    dtype, plain, operands = rng.choice(DTYPES), rng.random() < 0.4, []

    def somewhere():
        return problems.mesh(rng, most, most) if rng.random() < 0.1 else mesh

    for term in equation.partition("->")[0].split(","):
        term = term.replace("...", rng.choice(["", "1", "01"]))
        own = {index: 1 if rng.random() < 0.1 else lengths[index] for index in term}
        kind = rng.choice(["int8", "float32"]) if rng.random() < 0.1 else dtype
        shape = [own[index] for index in term]
        operands.append(problems.layout(rng, somewhere(), shape, kind, plain=plain, partial=0.35))
    if rng.random() < 0.5:
        return equation, operands, None
    shape = np.einsum(equation, *[np.zeros(layout.shape) for layout in operands]).shape
    dtype = np.result_type(*[layout.dtype for layout in operands]).name
    dst = problems.layout(rng, somewhere(), shape, dtype, plain=plain)
    return equation, operands, dst


def expected(equation, wholes, dtype):
    """The oracle's tensors are float64 if they are floats, so this rounds less than we do."""
    wide = {"f": float, "V": float, "c": complex}.get(dtype.kind, dtype)
    return np.asarray(np.einsum(equation, *[whole.astype(wide) for whole in wholes]))


def tolerance(operands):
    """Integers and booleans must be exact."""
    names = {layout.dtype.name for layout in operands}
    return 0.05 if "bfloat16" in names else 1e-4 * any(n[0] in "fc" for n in names)
