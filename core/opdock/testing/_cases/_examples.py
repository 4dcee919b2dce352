from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from opdock.errors import OpdockError
from opdock.ops._op import Declaration
from opdock.testing._cases import Case, Rivals


def example_cases(op: Declaration, device: torch.device) -> Iterator[Case]:
    """A user's op, on its own examples and beside its own reference."""

    def tensors_in(values: object) -> list[Tensor]:
        return [each for each in tree_leaves(values) if isinstance(each, Tensor)]

    def check(arguments: tuple[Any, ...]) -> None:
        ours, theirs = (tree_map_only(Tensor, Tensor.clone, arguments) for _ in range(2))
        # The arguments count too, since an op may change them.
        results = [
            tensors_in((op.function(*ours), ours)),
            tensors_in((op.reference(*theirs), theirs)),
        ]
        try:
            torch.testing.assert_close(*results, equal_nan=True)
        except AssertionError as error:
            raise OpdockError(
                f"{op.name} differs from its reference on {device}.", found=str(error)
            ) from None

    def prepare(arguments: tuple[Any, ...]) -> Rivals:
        moved = sum(each.nbytes for each in tensors_in((arguments, op.reference(*arguments))))
        return Rivals(partial(op.function, *arguments), partial(op.reference, *arguments), moved)

    for arguments in op.examples(device) if op.examples else ():
        title = ", ".join(str(tuple(each.shape)) for each in tensors_in(arguments))
        yield Case(title, partial(check, arguments), partial(prepare, arguments))
