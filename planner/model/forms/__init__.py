"""How the rules turn logical tensors into stored arrays, and back.

    templates.py    names with wildcards and numbers, which can be matched and filled in again
    table.py        the [stored], [cast] and [shapes] tables and the `drop` list of a rules file
    fusing.py       where each part of a fused array lies on a rank
    flat.py         flat buffers, and tensors that they cut inside a row
    model.py        the arrays of a rank, each made by a recipe
    formed.py       the recipes that some rules give one model, and what they refuse
    recognition.py  the reverse: logical shapes from the arrays that ranks hold

`planner.model.stored` is the way in.
"""
