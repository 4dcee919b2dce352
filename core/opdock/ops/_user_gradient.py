"""The gradient of a user's op: from its backward kernel if that can serve, else its reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from opdock._torch_state import RandomState, is_capturing
from opdock.ops import _tensors
from opdock.ops._definition import Definition, Kernel
from opdock.ops._reference_gradient import is_differentiable, pull_back


class UsersGradient:
    def __init__(
        self,
        schema: Any,
        reference: Kernel,
        kernel_takes: Callable[[Sequence[Any]], bool],
        has_backward: bool,
    ) -> None:
        self._schema, self.name, self._results = schema, schema.name, len(schema.returns)
        self._reference, self._kernel_takes = reference, kernel_takes
        self._has_backward = has_backward
        # The first result of each call that the reference served, and what it drew from, if it did.
        self._by_reference: Any = WeakIdKeyDictionary()

    def serve_by_reference(self, *arguments: Any) -> Any:
        """Notes what the backward pass must know: that no kernel ran, and the random state."""
        tensors = _tensors.tensors_in(arguments)
        is_recorded = not torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if torch.compiler.is_compiling() or not is_recorded or is_capturing():
            return self._reference(*arguments)
        before = RandomState([tensors[0].device])
        results = self._reference(*arguments)
        for first in _tensors.tensors_in([results])[:1]:
            self._by_reference[first] = before if before.torch_has_drawn() else None
        return results

    def backward_op(self, native: Callable[..., Any] | None) -> Definition:
        kinds = {str(each.type) for each in self._schema.returns}
        if kinds != {"Tensor"} or self._schema.is_mutable:
            raise ValueError(
                f"{self.name} can have a backward pass only if it changes no argument, and each "
                "of its results is a Tensor"
            )
        namespace, _, name = self.name.partition("::")
        own = str(self._schema).partition("(")[2].rpartition(") ->")[0]
        first = [f"Tensor _{what}{i}" for what in ("grad", "result") for i in range(self._results)]
        return Definition(
            schema=f"{namespace}::_{name}_backward({', '.join([*first, own])}) -> Tensor[]",
            reference=self._reference_backward,
            native=native,
            fake=lambda *given: [each.new_empty(each.shape) for each in self._varied(given)],
            tidy=self.as_gradients,
            dtypes=None,  # the results may have others
        )

    def _varied(self, given: Sequence[Any]) -> list[Tensor]:
        """Of the backward op's arguments, those that get a gradient."""
        return list(filter(is_differentiable, _tensors.tensors_in(given[2 * self._results :])))

    def _reference_backward(self, *given: Any) -> list[Tensor]:
        count = self._results
        return pull_back(self.name, self._reference, given[2 * count :], given[:count])

    def as_gradients(self, found: Any, *given: Any) -> list[Tensor]:
        varied = self._varied(given)
        found = found if isinstance(found, list | tuple) else [found]
        if len(found) != len(varied) or any(
            grad is not None and getattr(grad, "shape", None) != each.shape
            for grad, each in zip(found, varied, strict=False)
        ):
            raise ValueError(
                f"the backward pass of {self.name} must give a gradient, or None, for each "
                f"floating-point tensor: shapes {[tuple(each.shape) for each in varied]}, not "
                f"{[tuple(each.shape) if isinstance(each, Tensor) else each for each in found]}"
            )
        return [
            each.new_zeros(each.shape) if grad is None else grad.to(each.dtype).contiguous()
            for grad, each in zip(found, varied, strict=True)
        ]

    def save(self, ctx: Any, arguments: Sequence[Any], result: Any) -> None:
        leaves, ctx.shape = tree_flatten(list(arguments))
        ctx.places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        results = _tensors.tensors_in([result])
        ctx.had_kernel = not (results and results[0] in self._by_reference)
        ctx.drawn_from = None if ctx.had_kernel else self._by_reference.pop(results[0])
        results = results if self._has_backward else []
        ctx.save_for_backward(*(leaves[i] for i in ctx.places), *results)

    def compute(self, backward: Kernel, ctx: Any, grad: Any) -> list[Any]:
        leaves, saved = list(ctx.others), ctx.saved_tensors
        for place, tensor in zip(ctx.places, saved, strict=False):
            leaves[place] = tensor
        arguments, grads = tree_unflatten(leaves, ctx.shape), tree_leaves(grad)
        if self._has_backward and ctx.had_kernel and self._kernel_takes(arguments):
            flat = backward(*grads, *saved[len(ctx.places) :], *arguments)
        else:
            flat = pull_back(self.name, self._reference, arguments, grads, ctx.drawn_from)
        found = iter(flat)
        nested = tree_unflatten(
            [next(found) if is_differentiable(x) else None for x in leaves], ctx.shape
        )
        # torch wants one None, and not a list of them, for an argument such as int[].
        pairs = zip(nested, arguments, strict=True)
        return [each if _tensors.tensors_in([given]) else None for each, given in pairs]
