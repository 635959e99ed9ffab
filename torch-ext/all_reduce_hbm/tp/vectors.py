"""Flat vectors that `vector_to_parameters` has given to sharded weights.

In torch the parameters become views of the vector, so a later change to either shows in both. A
sharded weight takes a copy of its part instead. That is the same until one of the two changes
while the program still holds the vector, which is an error.
"""

import dataclasses
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._torch.sharding import version_of
from .digests import quick_checksums

_CURE = (
    "a sharded model's weights cannot share memory with the flat vector that vector_to_parameters "
    "was given, so a change to one does not reach the other. Pass it vector.clone(), and call it "
    "again after each change to the vector"
)


@dataclasses.dataclass(frozen=True)
class _Piece:
    """The elements of a vector that a weight was copied from, without keeping the vector alive."""

    storage: "weakref.ref[torch.UntypedStorage]"
    offset: int
    blank: Tensor
    checksums: list[int]
    version: int | None  # Of the copy.

    def was_written(self) -> bool:
        if (storage := self.storage()) is None:
            return False
        piece = torch.empty(0, dtype=self.blank.dtype, device=storage.device)
        piece.set_(storage, self.offset, self.blank.shape, self.blank.stride())
        return quick_checksums([piece]) != self.checksums


_pieces = WeakIdKeyDictionary()  # By the copy.


def note_copy(copy: Tensor, value: Tensor) -> None:
    """Remember `value` if it is a piece of a larger tensor, other than a mapped file."""
    if type(value) is Tensor and not value.is_meta:
        storage = value.untyped_storage()
        if storage.nbytes() > value.nbytes and storage.resizable():
            blank = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
            offset, checksums = int(value.storage_offset()), quick_checksums([value])
            _pieces[copy] = _Piece(weakref.ref(storage), offset, blank, checksums, version_of(copy))


def check_unwritten(copy: Tensor) -> None:
    if _pieces and (piece := _pieces.get(copy)) and piece.was_written():
        _refuse()


def check_all(parameters: Iterable[Tensor], will_change: bool = False) -> None:
    """Raise if a vector that the program holds has parted from the weights, or is about to."""
    if not _pieces:
        return
    if any(piece.was_written() for piece in _pieces.values()):
        _refuse()
    _let_go(parameters)
    for copy, piece in list(_pieces.items()):
        if piece.storage() is None:
            del _pieces[copy]
        elif will_change or version_of(copy) != piece.version:
            _refuse()


def _let_go(parameters: Iterable[Tensor]) -> None:
    """Replicated parameters are still views of the vector, and would keep it alive."""
    vectors = {id(piece.storage()) for piece in _pieces.values()}
    for parameter in parameters:
        if type(value := parameter.data) is Tensor and id(value.untyped_storage()) in vectors:
            with torch.inference_mode(False):
                parameter.data = value.clone()
            note_copy(parameter, value)


def _refuse() -> None:
    _pieces.clear()
    raise RuntimeError(_CURE)
