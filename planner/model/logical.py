"""Give a model's tensors their logical names, which are those of `save_pretrained`.

Every entry point reads names through here. A trainer's checkpoint, for example, becomes this:

    held                                                   logical
    app.model._orig_mod.model.norm.weight                  model.norm.weight
    app.model._orig_mod.model.layers.0.mlp.experts.down    a matrix for each expert
    app.model._orig_mod.lm_head.weight                     lm_head.weight, tied to the embedding
    app.optimizer.state.model.norm.weight.exp_avg          set aside
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from placements.regions import Shape
from planner.errors import PlanError
from planner.model.families import Config, families_of, read_config
from planner.model.families.family import Family, InMemory
from planner.model.names import is_training_state, unwrapped
from planner.model.pieces import Piece, carried, whole_piece
from planner.model.rules.patterns import numbers_apart, one_of_each_kind, with_numbers
from planner.model.rules.scales import block_of
from planner.model.tensors import Spec

_SCALES = "_scale_inv"  # ends the name of the scales of a stack of experts


@dataclass
class Model:
    """The logical tensors in what someone holds: some files, or a state dict.

    tensors     each logical tensor that is there, with any that the family does not know
    ties        for each tied tensor, whether or not it is there, the one that has its values
    renamed     for each held array that is just one tensor, that tensor
    pieces      for each other held array, where its tensors lie in it
    aside       the held arrays that are not the model's: training state, and all outside `prefix`
    rivals      the prefixes of other models among those
    misshapen   a sentence for each array that has not the shape to be taken apart
    untraced    the same for those that transformers computes on, as it saves them
    conflicts   the same for tensors that are there twice, or only in part
    """

    family: Family
    prefix: str = ""
    tensors: dict[str, Spec] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    pieces: dict[str, tuple[Piece, ...]] = field(default_factory=dict)
    whole_shapes: dict[str, Shape] = field(default_factory=dict)  # of those arrays
    aside: list[str] = field(default_factory=list)
    rivals: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    untraced: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    is_stated_class: bool = True  # False if the config names another class

    @property
    def obstacles(self) -> list[str]:
        """Why some arrays cannot be read as logical tensors."""
        return self.misshapen + self.untraced + self.conflicts

    def origin(self, name: str) -> str | None:
        """Return the tensor that has the values for a name, or None."""
        origin = name if name in self.tensors else self.ties.get(name, name)
        return origin if origin in self.tensors else None

    def pieces_in(self, held: str, shape: Shape) -> tuple[Piece, ...]:
        """Return what a held array is made of."""
        return self.pieces.get(held) or (whole_piece(self.renamed.get(held, held), shape),)

    def absent(self) -> Iterator[str]:
        """Yield the family's tensors that are not there under their own names."""
        for name, expected in self.family.tensors.items():
            if not (expected.is_optional or name in self.ties or name in self.tensors):
                yield name

    def refuse_if_unclear(self) -> None:
        """Refuse to go on with logical tensors that may not be the ones that are meant."""
        if self.rivals and self.prefix:
            prefixes = " and ".join(map(repr, [self.prefix, *self.rivals][:3]))
            raise PlanError(f"there are several models, under {prefixes}; choose with --only")
        if self.obstacles:
            raise PlanError(self.obstacles[0])

    def tie_as_family(self) -> None:
        """Lead every name of a tied tensor to one that is there: the saved one, if it is."""
        for name, origin in self.family.ties.items():
            self.tie(name, origin)

    def tie(self, name: str, origin: str) -> None:
        """Note that two names, and all that are tied to either, are one tensor."""
        ends = [self.ties.get(it, it) for it in (origin, name)]
        names = [*ends, *(it for it, to in self.ties.items() if to in ends)]
        held = next((it for it in names if it in self.tensors), ends[0])
        self.ties.update(dict.fromkeys(names, held))
        del self.ties[held]

    def keep(self, held: str, spec: Spec, name: str) -> None:
        """Take a held array for the one tensor `name`."""
        if name in self.tensors:
            self.conflicts.append(f"{held!r} and another array would both be named {name!r}")
        self.tensors[name], self.renamed[held] = spec, name


def logical(
    specs: Mapping[str, Spec], config: Config, *, last_resort: Family | None = None
) -> Model:
    """Read some arrays as the model of a config, or as another class of it if that fits better.

    A script that fine-tunes a classifier, for one, may be given the config of its base model.
    """
    families = families_of(config, specs)
    first = read_as(specs, next(families))
    absent = list(first.absent())
    is_stated = bool(read_config(config).get("architectures"))
    # The classes of one type differ only outside their layers, in names that have no number.
    if any(not numbers_apart(name)[1] for name in absent):
        for family in families:
            other = read_as(specs, family)
            if not any(other.absent()) and _fit(other, is_stated) > _fit(first, is_stated):
                other.is_stated_class = not is_stated
                return other
    if last_resort is not None and (absent or first.family.unknown):
        other = read_as(specs, last_resort)
        if first.family.unknown or not any(other.absent()):
            return other
    return first


def _fit(model: Model, is_stated: bool) -> tuple[int, int]:
    """Count the tensors that the family knows, and if no class is stated, also their true names."""
    known = [name for name in model.tensors if name in model.family.tensors]
    as_held = sum(held.endswith(name) for held, name in model.renamed.items())
    return len(known), 0 if is_stated else as_held


def read_as(
    specs: Mapping[str, Spec],
    family: Family,
    *,
    as_they_are: Collection[str] = (),
    are_shards: bool = False,
) -> Model:
    """Read some arrays as one family's.

    The arrays in `as_they_are`, by their names without the prefix, are not taken apart. With
    `are_shards`, the shapes are not those of whole arrays, and the family's are taken instead.
    """
    prefix, *rivals = prefixes_of(specs, family)
    model = Model(family, prefix, rivals=rivals)
    inside = {}
    for held in specs:
        name = unwrapped(held)
        if not name.startswith(prefix):
            model.aside.append(held)
        elif (name := name.removeprefix(prefix)) in family.tensors or not is_training_state(name):
            inside[held] = name
        else:
            model.aside.append(held)
    names = {held: _usual_name(name, specs[held][0], family) for held, name in inside.items()}
    # An extra tensor stays extra, though transformers might take its name for that of another.
    taken = set(inside.values())
    names = {held: inside[held] if name in taken else name for held, name in names.items()}
    forms = _in_memory({name: specs[held][0] for held, name in names.items()}, family, are_shards)
    for held, name in names.items():
        form = forms.get(name)
        if form is None and name not in family.tensors and inside[held].startswith(tuple(rivals)):
            model.aside.append(held)  # another model's, as ref_model.* beside bare names
        elif form is None or form.only_tensor:
            model.keep(held, specs[held], form.only_tensor if form else name)
        elif inside[held] in as_they_are and name not in family.tensors:
            model.keep(held, specs[held], name)
        else:
            _take_apart(model, held, specs[held], form, are_shards)
    _check_covered(model)
    model.tie_as_family()
    return model


def prefixes_of(names: Iterable[str], family: Family) -> list[str]:
    """Return what stands before the model's names, and then before those of any other models.

    A prefix explains a name if the rest of that name is the family's. The one that explains most
    names is the model's. Another is a second model's if it explains over half as many further ones.
    So a whole model under "actor." and its layers under "critic." give ["actor.", "critic."].
    """
    if family.unknown:
        return [""]
    examples = one_of_each_kind(map(unwrapped, names))
    votes: Counter[str] = Counter()
    explained: dict[str, set[str]] = {}
    for name in examples:
        for start in [0, *(dot.end() for dot in re.finditer(r"\.", name))]:
            prefix, rest = name[:start], name[start:]
            if is_training_state(prefix):
                break
            is_usual = rest in family.tensors or family.in_memory(rest, (0, 0, 0))
            if is_usual or family.other_name(rest):
                votes[prefix] += 2 if is_usual else 1
                explained.setdefault(prefix, set()).add(name)
    ranked = sorted(votes, key=lambda it: (-len(explained[it]), -votes[it], len(it), it)) or [""]
    found, taken = ranked[:1], set(explained.get(ranked[0], ()))
    for prefix in ranked[1:]:
        if 2 * len(explained[prefix] - taken) > len(explained[ranked[0]]):
            found.append(prefix)
            taken |= explained[prefix]
    return found


def _usual_name(name: str, shape: Shape, family: Family) -> str:
    """Return the name that an array has in the family's files, or else in its memory."""
    if name in family.tensors or family.unknown or family.in_memory(name, shape):
        return name
    if usual := family.other_name(name):
        return usual
    # A quantised module's other tensors go wherever its weight would.
    module, _, leaf = name.rpartition(".")
    if (weight := _saved_name(f"{module}.weight", shape, family)) and weight.endswith(".weight"):
        return weight.removesuffix("weight") + leaf
    # A layer that the config has no place for is named like the first, so that the check sees it.
    in_first, numbers = numbers_apart(name)
    saved = _saved_name(in_first, shape, family) if numbers else None
    if saved and len(numbers_apart(saved)[1]) == len(numbers):
        return with_numbers(saved, numbers)
    return name


def _saved_name(name: str, shape: Shape, family: Family) -> str | None:
    """Return the family's tensor that an array would be, under that name or another."""
    if name not in family.tensors:
        name = family.other_name(name) or name
    if name not in family.tensors and (form := family.in_memory(name, shape)):
        name = form.only_tensor
    return name if name in family.tensors else None


def _in_memory(
    shapes: Mapping[str, Shape], family: Family, are_shards: bool
) -> dict[str, InMemory]:
    """Return what those arrays are made of that are not as they would be saved."""
    forms = {name: it for name, shape in shapes.items() if (it := family.in_memory(name, shape))}
    # A few names are used both in memory and on disk. Their shapes tell, or else the other names.
    fit_disk = {
        name
        for name in forms
        if name in family.tensors and family.tensors[name].shape == shapes[name]
    }
    is_state_dict = len(forms) > len(fit_disk)
    for name in fit_disk:
        if not is_state_dict or forms[name].shape != shapes[name]:
            del forms[name]
    if not are_shards:
        forms |= _turned_stacks(shapes, forms, family)
    for name, shape in shapes.items():
        if name.endswith(_SCALES) and (stack := forms.get(name.removesuffix(_SCALES))):
            forms[name] = _scales_of(stack, shape)
    return forms


def _turned_stacks(
    shapes: Mapping[str, Shape], forms: Mapping[str, InMemory], family: Family
) -> dict[str, InMemory]:
    """Return the stacks of experts that are [experts, in, out] in place of [experts, out, in]."""
    stacks = {name: it for name, it in forms.items() if len(it.shape) == 3 and ".experts." in name}
    for name in (family.loaded_either_way & shapes.keys()) - forms.keys():
        shape = family.tensors[name].shape_or_zeros
        if len(shape) == 3:
            stacks[name] = InMemory(shape, (whole_piece(name, shape),))
    turned = {name: (it.shape[0], it.shape[2], it.shape[1]) for name, it in stacks.items()}
    # A square stack does not show which way round it is, so it goes with the other of its layer.
    modules = {
        name.rpartition(".")[0]
        for name, shape in turned.items()
        if shapes[name] == shape != stacks[name].shape
    }
    found = {}
    for name, (shape, pieces, *_) in stacks.items():
        if name.rpartition(".")[0] in modules:
            turn = whole_piece(name, shape)._replace(dims=(0, 2, 1))
            moved = tuple([part for piece in pieces for part in carried(piece, turn)])
            found[name] = InMemory(turned[name], moved)
    return found


def _scales_of(stack: InMemory, shape: Shape) -> InMemory:
    """Return the pieces of a stack's scales, which have an element for each block of it."""
    block = block_of(_SCALES, stack.shape, shape, None) or ()
    if not block or any(at % n for it in stack.pieces for at, n in zip(it.start, block)):
        return InMemory(shape, (), "a block of weights that share a scale would be cut")
    pieces = [
        Piece(
            it.tensor + _SCALES,
            tuple([(0, -(-length // block[dim])) for dim, length, _ in it.along()]),
            tuple([at // each for at, each in zip(it.start, block)]),
            it.dims,
        )
        for it in stack.pieces
    ]
    return InMemory(shape, tuple(pieces))


def _take_apart(model: Model, held: str, spec: Spec, form: InMemory, is_shard: bool) -> None:
    """Add the tensors that a held array is made of to the model, or note why that fails."""
    shape, dtype = spec
    if form.obstacle:
        model.untraced.append(f"{held!r} cannot be made into what is saved, as {form.obstacle}")
    elif form.shape != shape and not is_shard:
        model.misshapen.append(
            f"tensor {held!r} should be {list(form.shape)} by config.json and is {list(shape)}"
        )
    else:
        model.pieces[held], model.whole_shapes[held] = form.pieces, form.shape
        for piece in form.pieces:
            if piece.tensor not in model.tensors:
                expected = model.family.tensors.get(piece.tensor)
                lengths = zip(expected.shape if expected else piece.shape, piece.shape)
                model.tensors[piece.tensor] = tuple([whole or n for whole, n in lengths]), dtype
            elif model.tensors[piece.tensor][1] != dtype:
                model.conflicts.append(f"{piece.tensor!r} would be made of arrays of two types")


def _check_covered(model: Model) -> None:
    """Leave out a tensor that lacks one of the arrays that it is made of. It is then absent."""
    counts: Counter[str] = Counter()
    for pieces in model.pieces.values():
        for piece in pieces:
            counts[piece.tensor] += math.prod(piece.shape)
    for name in counts.keys() & model.renamed.values():
        model.conflicts.append(f"{name!r} is there by itself, and also as a part of another array")
    for name, count in counts.items():
        if count != math.prod(model.tensors[name][0]):
            model.conflicts.append(f"{name!r} is made of several arrays, and one is missing")
            del model.tensors[name]
