"""What a rules file says: a layout for each tensor, its stage, and the array that holds it.

rules.py        `Rules`, which reads a document and answers for each tensor
rule.py         one entry of [tensors], with cuts.py, padding.py and scales.py
grid.py         the mesh, with stages.py for [stages], experts.py for [experts], dealing.py for both
forms.py        [stored], [cast], [shapes] and `drop`, whose names templates.py matches
rope.py         [rope], the order of the rows within a head
sizes.py        [sizes], which size_checks.py and its [checks] hold to the model
derived.py      the rules that a family (auto.py) or a tp_plan (tp_plan.py) stands for
"""
