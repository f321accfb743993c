"""What an ordered plan can do about tensors that several of its entries use. Pure functions."""

import collections
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from keras_fastnorm.fusion import patterns, roles
from keras_fastnorm.fusion.patterns import Block, Call
from keras_fastnorm.fusion.roles import Kind

Entry = Call | Block


def _calls(entry: Entry) -> list[Call]:
    return entry.calls if isinstance(entry, Block) else [entry]


def _input(entry: Entry) -> int:
    return id(_calls(entry)[0].operands[0])


def _output(entry: Entry) -> int:
    return id(_calls(entry)[-1].node.outputs[0])


class _Uses:
    def __init__(self, entries: Sequence[Entry], outputs: Sequence[Any]) -> None:
        self._entries, self._outputs = entries, set(map(id, outputs))
        self.places: dict[int, list[int]] = collections.defaultdict(list)  # one for each use
        for place, entry in enumerate(entries):
            for tensor in (x for call in _calls(entry) for x in call.node.input_tensors):
                self.places[id(tensor)].append(place)

    def are_hidden(self, key: int) -> bool:
        """Whether no code of a user's gets the tensor, and so might ask for its gradient."""
        users = (self._entries[place] for place in self.places[key])
        ours = all(isinstance(user, Block) or roles.is_inert(user.role) for user in users)
        return ours and key not in self._outputs

    def only_convolved(self, entry: Entry) -> bool:
        """Whether it is a concatenation of channels that only a convolution reads."""
        if isinstance(entry, Block) or entry.role.kind is not Kind.JOIN or entry.obstacle:
            return False
        key, sizes = _output(entry), entry.node.outputs[0].shape[:-1]
        user = self._entries[self.places[key][0]] if len(self.places[key]) == 1 else None
        if not isinstance(user, Block) or not user.producer or key in self._outputs:
            return False
        # Where sizes are unknown, only the concatenation itself would notice that they differ.
        fits = all(sizes[1:]) and all(x.shape[:-1] == sizes for x in entry.operands)
        return fits and user.producer.role.kind is Kind.CONVOLUTION and _input(user) == key

    def can_read_a_recipe(self, key: int, but_as_a_residual: bool = False) -> bool:
        def can(place: int) -> bool:
            user = self._entries[place]
            if not isinstance(user, Block) or self.places[key].count(place) > 1:
                return self.only_convolved(user)
            adds = but_as_a_residual and id(user.residual) == key
            return adds or (patterns.reads_recipes(user) and _input(user) == key)

        return key not in self._outputs and all(map(can, self.places[key]))


def arrange(entries: Sequence[Entry], outputs: Sequence[Any]) -> list[Entry]:
    entries = _with_adds_before_norms(list(entries), _Uses(entries, outputs))
    uses, dropped = _Uses(entries, outputs), set()
    kept = {_input(entry) for entry in entries if isinstance(entry, Block)}
    joins = {_output(e): e for e in entries if isinstance(e, Call) and uses.only_convolved(e)}
    arranged: list[Entry] = []
    for place, entry in enumerate(entries):
        if isinstance(entry, Block):
            # A sum is made again from its residual, so that is worth it only if that is kept.
            residual, sums = id(entry.residual), entry.residual is not None
            worth = not sums or (residual in kept and residual not in dropped)
            if worth and uses.can_read_a_recipe(_output(entry), but_as_a_residual=sums):
                entry = replace(entry, recompute=True)
                dropped.add(_output(entry))
            entry = replace(
                entry, passes_on=_passes_on(entry, place, uses), join=joins.get(_input(entry))
            )
        arranged.append(entry)
    return arranged


def _passes_on(block: Block, place: int, uses: _Uses) -> bool:
    if block.producer is None or block.producer.role.kind is Kind.GATE or block.adds_first:
        return False
    places = uses.places[_input(block)]
    return places[-1] > place and places.count(place) == 1 and uses.are_hidden(_input(block))


def _with_adds_before_norms(entries: list[Entry], uses: _Uses) -> list[Entry]:
    taken = set()
    for place, add in enumerate(entries):
        if isinstance(add, Block) or add.role.kind is not Kind.ADD:
            continue
        users = uses.places[_output(add)]
        if not users or users.count(users[0]) > 1 or not uses.are_hidden(_output(add)):
            continue
        first = entries[users[0]]
        reads_it = isinstance(first, Block) and _input(first) == _output(add)
        if (
            isinstance(first, Block)
            and reads_it
            and (longer := patterns.with_add_before(first, add))
        ):
            entries[users[0]] = longer
            taken.add(place)
    return [entry for place, entry in enumerate(entries) if place not in taken]
