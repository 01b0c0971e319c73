"""The roles that a parameter's own module settles: norm, bias, embedding and matrix.

The evidence is the module's torch base class, the shapes of its parameters, the operations that its
`forward` refers to, and the words in the names.
"""

from __future__ import annotations

from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from optfactory._model.forward import operations
from optfactory._model.tree import Part, Slot
from optfactory._model.words import name_has
from optfactory._model.wrappers import class_names
from optfactory._torch_private import Convolution, NormWithStatistics

_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, NormWithStatistics)
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_PROJECTIONS = (nn.Linear, nn.Bilinear, Convolution)

_STANDARDIZING = frozenset({"rsqrt", "var", "var_mean", "std", "std_mean", "layer_norm", "rms_norm"})
_PRODUCTS = frozenset({"linear", "matmul", "mm", "bmm", "addmm", "einsum", "embedding", "conv1d", "conv2d"})


class RoleGuess(NamedTuple):
    roles: frozenset[str] = frozenset()
    possible: frozenset[str] = frozenset()

    def merge(self, other: RoleGuess) -> RoleGuess:
        """Both guesses at once. A matrix is a hidden weight, so any other role displaces that one."""
        roles = self.roles | other.roles
        return RoleGuess(roles - {"matrix"} or roles, (self.possible | other.possible) - roles)


def surely(*roles: str) -> RoleGuess:
    return RoleGuess(roles=frozenset(roles))


def possibly(role: str) -> RoleGuess:
    return RoleGuess(possible=frozenset({role}))


_guesses: WeakKeyDictionary[Part, dict[str, RoleGuess]] = WeakKeyDictionary()


def infer_roles(part: Part, slot: Slot) -> RoleGuess:
    """The roles of one of `part`'s own parameters, wherever in a model it stands."""
    if part not in _guesses:
        owner = _Owner(part)
        _guesses[part] = {own.name: owner.infer_roles(own) for own in part.slots}
    return _guesses[part][slot.name]


class _Owner:
    """What a module says about all of its own parameters."""

    def __init__(self, part: Part) -> None:
        module, slots = part.module, part.slots
        self.module = module
        # What it computes itself, as opposed to the members and settings that it reads.
        self.operations = operations(module).difference(vars(module), part.member_names)
        self.multiplies = bool(self.operations & _PRODUCTS)
        self.normalizes = _normalizes(self.operations)
        self.is_table = isinstance(module, _TABLES) or (part.size == 1 and "embedding" in self.operations)
        self.is_called_norm = any(name_has(name, "norm") for name in class_names(module))
        self.matrix_sides = {size for slot in slots if not _is_vector(slot) for size in slot.shape}
        self.holds_batches = any(len(slot.shape) == 3 for slot in slots)
        # One that multiplies by a matrix is no norm, even if it takes norms, as DoRA's magnitudes do.
        self.is_elementwise = (
            not part.children
            and not self.multiplies
            and (not self.matrix_sides or len({slot.shape for slot in slots}) == 1)
        )
        # Each of these alone misleads: activations keep an epsilon, and a layer scale has a gain.
        self.norm_clues = (
            self.normalizes
            + (not self.matrix_sides and any(name_has(name, "epsilon") for name in vars(module)))
            + all(name_has(slot.name, "gain") or _is_named_bias(slot) for slot in slots)
        )

    def infer_roles(self, slot: Slot) -> RoleGuess:
        name = slot.name
        if self._is_in_norm(slot):
            return surely("norm", "bias") if _is_named_bias(slot) else surely("norm")
        if name_has(name, "bias"):
            return surely("embedding" if name_has(name, "table") else "bias")
        if name_has(name, "shift") and self._fits_a_matrix(slot):
            return surely("bias")
        if self.is_table or (name_has(name, "token") and not name_has(name, "weight")):
            return surely("embedding")
        if self._is_matrix(slot):
            return surely("matrix")
        return possibly("norm") if self._may_be_in_norm(slot) else RoleGuess()

    def _is_in_norm(self, slot: Slot) -> bool:
        if isinstance(self.module, _NORMS) or (name_has(slot.name, "norm") and _is_vector(slot)):
            return True
        if isinstance(self.module, _PROJECTIONS + _TABLES):
            return False
        if self.is_elementwise:
            return self.is_called_norm or self.norm_clues >= 2
        return self.is_called_norm and name_has(slot.name, "gain") and _is_vector(slot)

    def _may_be_in_norm(self, slot: Slot) -> bool:
        """A vector in a module that normalizes among other things, or a gain whose use is out of sight."""
        is_gain = name_has(slot.name, "gain")
        if self.is_elementwise:
            return self.normalizes or (is_gain and (not self.operations or "apply" in self.operations))
        return is_gain and bool(self.operations & _STANDARDIZING)

    def _is_matrix(self, slot: Slot) -> bool:
        """A projection's weight is one whatever its shape: it may have one output, or be lazy or packed."""
        if not _is_vector(slot):
            return True
        if isinstance(self.module, _PROJECTIONS):
            return slot.name == "weight"
        return self.multiplies and len(slot.shape) == 2 and name_has(slot.name.rpartition(".")[2], "weight")

    def _fits_a_matrix(self, slot: Slot) -> bool:
        """Whether a parameter is shaped like the output of a matrix, or of a batch of them, beside it."""
        return (
            bool(slot.shape)
            and slot.shape[-1] in self.matrix_sides
            and (_is_vector(slot) or (len(slot.shape) == 2 and self.holds_batches))
        )


def _normalizes(used: frozenset[str]) -> bool:
    return bool(
        used & (_STANDARDIZING | {"normalize"})
        or ("mean" in used and used & {"sqrt", "pow", "square"})
        or any(name_has(name, "norm") for name in used)
    )


def _is_vector(slot: Slot) -> bool:
    """Whether a parameter has at most one real axis, as `(1, 1, 768)` has."""
    return sum(size != 1 for size in slot.shape) <= 1


def _is_named_bias(slot: Slot) -> bool:
    return name_has(slot.name, "bias") or name_has(slot.name, "shift")
