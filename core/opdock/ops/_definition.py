"""What an op is, ours or a user's, and how one is found by name."""

import importlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from opdock import registry
from opdock._text import describe_exception, listing
from opdock.errors import OpdockError
from opdock.hookspecs import Sources
from opdock.ops._tensors import NATIVE_DTYPES
from opdock.registry._op_names import BUILT_IN, op_names

#: Takes the arguments of its op's reference. It may carry a `backward`, which is a kernel too.
Kernel = Callable[..., Any]
#: Runs a kernel on small inputs, in some dtypes. Gives pairs: its result, and the reference's.
Trial = Callable[
    ["Definition", Kernel, torch.device, Sequence[torch.dtype]], Iterable[tuple[Any, Any]]
]


class Gradient(NamedTuple):
    """An op's derivative, in the two halves that `torch.library.register_autograd` takes."""

    #: `save(ctx, arguments, result)`
    save: Callable[[Any, Sequence[Any], Any], None]
    #: `compute(backward, ctx, grad)` gives one gradient for each argument. `backward` calls the
    #: backward op, and `grad` is a sequence if the op has several results.
    compute: Callable[[Any, Any, Any], Sequence[Any]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Definition:
    """Unless a field says otherwise, its function takes all the schema's arguments by position."""

    #: As for `torch.library`, with a namespace.
    schema: str
    #: The op in plain torch. A plugin's callable has this signature.
    reference: Kernel
    #: `native(launch, *arguments)` allocates the results and launches the op's built kernels.
    native: Callable[..., Any] | None
    #: What users call. A backward op has neither this nor a trial.
    function: Callable[..., Any] | None = None
    #: For the check of a kernel at its first use.
    trial: Trial | None = None
    #: Raises if the arguments are wrong. It reads no data, so its verdict can be remembered.
    check: Callable[..., None] | None = None
    #: Gives empty results, for tracing. The default is the reference.
    fake: Callable[..., Any] | None = None
    #: `tidy(result, *arguments)` puts a kernel's result in the form that the schema states.
    tidy: Callable[..., Any] | None = None
    #: A kernel runs only if every tensor has one of these. None means any.
    dtypes: Collection[torch.dtype] | None = frozenset({*NATIVE_DTYPES, torch.bool})
    #: Whether a kernel takes tensors with any strides. If not, they are made contiguous first.
    any_strides: bool = False
    #: If not, `fake` serves a first argument that has no elements.
    takes_empty: bool = True
    #: On the CPU, `in_torch` serves a first argument with fewer than `small` elements.
    small: int = 0
    in_torch: Kernel | None = None
    #: If so, only the CPU needs a kernel: `function` calls torch's own where there is none.
    torch_serves: bool = False

    gradient: Gradient | None = None
    #: The op that `gradient` calls. Its kernels are in this op's sources.
    backward: "Definition | None" = None

    #: For an op over lists of tensors. It takes the schema's arguments, sorts the tensors into
    #: tables, and calls the kernel or the reference on each.
    run_lists: Callable[..., Any] | None = None

    #: By backend. A plugin's own kernel for this op comes first.
    sources: Mapping[str, Sources | Kernel] = field(default_factory=dict)
    #: A host library that lacks one of these is passed over when it is loaded.
    entry_points: Sequence[str] = ()
    #: The work of `opdock check` and `opdock bench`, in the forms of `_examples`.
    examples: Sequence[Any] = ()
    #: `flops(result, *arguments)` counts floating-point operations, for `opdock.flops`.
    flops: Callable[..., int] | None = None
    #: The same for the multiply-adds of its matrix products, which `flops` then leaves out.
    macs: Callable[..., int] = lambda *_, **__: 0

    @property
    def qualified_name(self) -> str:
        return self.schema.partition("(")[0].strip()

    @property
    def buildable(self) -> dict[str, Sources]:
        return {name: each for name, each in self.sources.items() if isinstance(each, Sources)}

    @property
    def is_built_in(self) -> bool:
        return self.qualified_name.removeprefix("opdock::").removesuffix("_backward") in BUILT_IN

    @property
    def name(self) -> str:
        """The name in hooks, commands and messages. A built-in op's has no namespace."""
        name = self.qualified_name
        return name.removeprefix("opdock::") if self.is_built_in else name


#: The ops that are registered in this process, by name.
defined: dict[str, Definition] = {}


def definition(name: str) -> Definition:
    if name in defined:
        return defined[name]
    for entry in registry.entries("opdock.ops"):
        if entry.name == name:
            return _published(entry)
    choices = listing(list(dict.fromkeys([*op_names(), *defined])))
    raise ValueError(f"there is no op named {name!r}; choose from {choices}")


def _published(entry: registry.Entry) -> Definition:
    module, _, attribute = entry.target.partition(":")
    try:
        return defined[getattr(importlib.import_module(module), attribute).name]
    except Exception as error:
        raise OpdockError(
            f"the op {entry.name} cannot be imported.",
            found=describe_exception(error),
            fix=f"repair {entry.provider}; its entry point must name an opdock.Op, as module:name",
        ) from error
