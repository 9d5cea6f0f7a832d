"""What a rules file says: a layout for each tensor, its stage, and the array that holds it.

rules.py        `Rules`, which reads a document and answers for each tensor
rule.py         one entry of [tensors], with cuts.py, padding.py and scales.py
stages.py       [stages], with experts.py for [experts] and dealing.py for both
forms.py        [stored], [cast], [shapes] and `drop`, whose names templates.py matches
derived.py      the rules that a family (auto.py) or a tp_plan (tp_plan.py) stands for
"""
