"""`opdock.Op`: makes a user's op into the same kind of definition that a built-in op has."""

import difflib
import functools
import importlib
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from opdock import registry
from opdock._log import warn_once
from opdock._torch_state import RandomState
from opdock.hookspecs import Sources
from opdock.ops import _tensors
from opdock.ops._definition import Definition, Gradient, Kernel, defined, definition
from opdock.ops._dispatch import register
from opdock.ops._examples import Arguments, differentiated, values
from opdock.ops._user_gradient import UsersGradient

_16_BITS = {torch.bfloat16, torch.float16}
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
# Words that people write for a backend, and that no spelling check would catch.
_MEANT = {"gpu": "cuda", "nvidia": "cuda", "hip": "rocm", "amd": "rocm", "host": "cpu"}


class Op:
    """Declare an op. The result is called like a function, and is `torch.ops.NAMESPACE.NAME` too.

    Args:
        schema: as for `torch.library`: `"mylib::axpy(Tensor x, Tensor y, float a) -> Tensor"`.
        reference: the op in plain torch. It is the oracle and the fallback.
        native: `native(launch, *arguments)` allocates the results and calls `launch`. Its tensors
            are contiguous and on one device. It may return `NotImplemented` for the reference.
        sources: by backend name, what to build, or a callable that takes the op's arguments.
        dtypes: a kernel is used only if every tensor has one of these.
        examples: gives argument tuples for a device, for `opdock check` and `opdock bench`.
            The first is also the input on which a GPU kernel is checked at its first use.
        fake: takes the op's arguments and gives empty results, for `torch.compile`. By default
            the reference gives their shapes.
        backward: `backward(launch, *grads, *results, *arguments)` gives a gradient, or None, for
            each floating-point tensor among the arguments. By default the reference is
            differentiated.
    """

    def __init__(
        self,
        schema: str,
        *,
        reference: Callable[..., Any],
        native: Callable[..., Any] | None = None,
        sources: Mapping[str, Sources | Callable[..., Any]],
        dtypes: Sequence[torch.dtype] = (torch.float32,),
        examples: Callable[[torch.device], Iterable[tuple[Any, ...]]] | None = None,
        fake: Callable[..., Any] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        self._schema = _parse(schema)
        self.name: str = self._schema.name
        self._module = _module_being_run()
        kernels = _checked_sources(self.name, sources)
        is_built = not all(map(callable, kernels.values()))
        if not (callable(reference) and (callable(native) or (native is None and not is_built))):
            raise TypeError(f"reference and native of {self.name} must be functions")
        if not all(each is None or callable(each) for each in (fake, backward)):
            raise TypeError(f"fake and backward of {self.name} must be functions, or None")
        if backward and kernels and not is_built:
            raise TypeError(
                f"backward= of {self.name} launches built kernels, and its sources are all "
                "callables; give those a `backward` attribute instead"
            )
        self.reference, self._dtypes, self._examples = reference, frozenset(dtypes), examples
        self._results = len(self._schema.returns)
        has_backward = bool(backward) or any(hasattr(k, "backward") for k in kernels.values())
        gradient = UsersGradient(
            self._schema, self._run_reference, self._kernel_takes, has_backward
        )
        is_differentiable = self._results and not self._schema.is_mutable

        op = Definition(
            schema=schema,
            reference=gradient.serve_by_reference,
            native=native,
            function=self,
            trial=self._trial,
            fake=fake or self._shapes_from_reference,
            tidy=None if self._results == 1 else self._as_results,
            dtypes=self._dtypes,
            sources=kernels,
            examples=[Arguments(examples)] if examples else [],
            gradient=Gradient(gradient.save, gradient.compute) if is_differentiable else None,
            backward=gradient.backward_op(backward) if has_backward else None,
        )
        self._dispatcher = register(op)
        self._run, parameters = self._dispatcher.run, self._dispatcher.schema
        # The number of arguments with which a call is complete as it stands.
        self._count = (
            parameters.positional if parameters.positional == len(parameters.names) else -1
        )

    def __repr__(self) -> str:
        return f"<Op {self._schema}>"

    def __deepcopy__(self, memo: object) -> "Op":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._module, self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == self._count and not kwargs:
            return self._run(*args)
        schema = self._dispatcher.schema
        if not schema.accepts(args, kwargs):  # torch explains the mistake
            return self._dispatcher.registered(*args, **kwargs)
        return self._run(*schema.complete(args, kwargs))

    def _run_reference(self, *arguments: Any) -> Any:
        written = self._dispatcher.schema.written
        versions = _versions(arguments[place] for place in written)
        try:
            results = self.reference(*arguments)
        except RuntimeError:
            # Autocast mixes 16 bits with fp32, and is not on in here to join them again.
            dtypes = {each.dtype for each in _tensors.tensors_in(arguments)}
            is_mixed = torch.float32 in dtypes and dtypes & _16_BITS
            if not is_mixed or _versions(arguments[place] for place in written) != versions:
                raise
            wide = _tensors.mapped(_widened, arguments)
            results = self.reference(
                *(x if i in written else wide[i] for i, x in enumerate(arguments))
            )
        # Contiguous, as a kernel's are, so that a compiled graph holds for both.
        return tree_map_only(
            Tensor, lambda x: x.contiguous() if _tensors.is_strided(x) else x, results
        )

    def _shapes_from_reference(self, *arguments: Any) -> Any:
        try:
            # torch splits composite ops at this key. Whole, some give wrong symbolic shapes.
            with torch.no_grad(), torch._C._SetExcludeDispatchKeyGuard(_AUTOGRAD, False):
                return self._run_reference(*arguments)
        except RuntimeError as error:
            if type(error) is not RuntimeError:  # torch's compiler acts on its own kinds
                raise
            raise RuntimeError(
                f"the reference of {self.name} gave no shapes for its results: {error}\n"
                "If the arguments are right, give the op a fake= function"
            ) from error

    def _as_results(self, result: Any, *arguments: Any) -> Any:
        if not self._results:
            return None
        if not isinstance(result, list | tuple) or len(result) != self._results:
            raise TypeError(f"{self.name} must return {self._results} results, as its schema says")
        return tuple(result)

    def _trial(
        self, op: Definition, kernel: Kernel, device: torch.device, _: object
    ) -> Iterator[tuple[Any, Any]]:
        """On the first example. The arguments count as results, since an op may change them."""
        for example in itertools.islice(self._examples(device) if self._examples else (), 1):
            arguments = self._dispatcher.schema.converted(example)
            ours, theirs = (tree_map_only(Tensor, _contiguous_copy, arguments) for _ in range(2))
            if not self._kernel_takes(ours):
                return
            found, before = kernel(*ours), RandomState([device])
            wanted = self._run_reference(*theirs)
            # A reference that draws random numbers has no one right answer.
            if found is NotImplemented or before.torch_has_drawn():
                return
            yield (found, ours), (wanted, theirs)
            if op.backward and op.backward.tidy and hasattr(kernel, "backward"):
                results = tree_leaves(found)
                grads = [values(each.shape, each.dtype, device, 0) for each in results]
                given = *grads, *results, *ours
                if (found := kernel.backward(*given)) is not NotImplemented:
                    wanted = differentiated(self._run_reference, theirs)[1]
                    yield op.backward.tidy(found, *given), wanted

    def _kernel_takes(self, arguments: Sequence[Any]) -> bool:
        tensors = _tensors.tensors_in(arguments)
        return all(each.dtype in self._dtypes and _tensors.is_strided(each) for each in tensors)


def _module_being_run() -> str:
    """The module whose import declares the op, perhaps through a helper."""
    frames = (
        frame
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if frame.f_code.co_name == "<module>"
    )
    return next((frame.f_globals.get("__name__", "__main__") for frame in frames), "__main__")


def _unpickled(module: str, name: str) -> Any:
    """An op travels as its name, and the module that declares it."""
    if name not in defined:
        importlib.import_module(module)
    return definition(name).function


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _16_BITS else tensor


def _versions(arguments: Iterable[Any]) -> list[int]:
    return [each._version for each in _tensors.tensors_in(arguments) if not each.is_inference()]


def _contiguous_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _checked_sources(op: str, sources: Any) -> dict[str, Sources | Kernel]:
    callables = {}
    if isinstance(sources, Mapping):
        callables = {k: v for k, v in sources.items() if isinstance(k, str) and callable(v)}
        sources = {name: each for name, each in sources.items() if name not in callables}
    checked = {**registry.checked_sources(sources, f"the sources of {op}"), **callables}
    for name in checked.keys() - registry.USUAL_NAMES:
        if meant := _backend_meant_by(name):
            warn_once(
                f"{op} has sources for {name!r}, which is no backend; did you mean {meant!r}?"
            )
    return checked


def _backend_meant_by(name: str) -> str | None:
    """Any other name may be a backend that is not installed here."""
    known = [*registry.USUAL_NAMES, *registry.names()]
    if name in known:
        return None
    word = name.lower().strip()
    reordered = [each for each in known if sorted(each) == sorted(word)]
    close = reordered or difflib.get_close_matches(word, known, n=1, cutoff=0.7)
    return _MEANT.get(word) or next(iter(close), None)


def _parse(schema: str) -> Any:
    refuse = functools.partial(_bad_schema, schema)
    try:
        parsed = torch._C.parse_schema(schema)
    except (RuntimeError, TypeError, ValueError) as error:
        raise refuse(str(error).strip().partition("\n")[0]) from error
    if "::" not in parsed.name or parsed.overload_name:
        raise refuse("it needs a namespace, and no overload name")
    if any(each.alias_info for each in parsed.returns):
        raise refuse("a result may not alias an argument; an in-place op returns ()")
    if any(each.kwarg_only and "Tensor" in str(each.type) for each in parsed.arguments):
        raise refuse("a tensor may not come after the *")
    return parsed


def _bad_schema(schema: str, cause: str) -> ValueError:
    example = "mylib::axpy(Tensor x, Tensor y, float a) -> Tensor"
    return ValueError(f"{schema!r} is not a schema like {example!r}: {cause}")
