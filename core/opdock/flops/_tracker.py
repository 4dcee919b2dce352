"""Knows which module is running, in the forward pass and in the backward pass.

Autograd numbers its nodes as it makes them. Noting that number whenever a module starts or ends
tells whose node is running later, with no hook on any tensor.
"""

import bisect
import contextlib
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from opdock.flops._backward import next_node_number
from opdock.flops._cost import Cost
from opdock.flops._tree import Row, nearest

OTHER_THREADS = "(modules called from other threads)"


@dataclass
class Account:
    """What one row did. The counts leave out its children's; the seconds include them."""

    calls: int = 0
    seconds: float = 0.0
    forward: defaultdict[str, Cost] = field(default_factory=lambda: defaultdict(Cost))
    backward: defaultdict[str, Cost] = field(default_factory=lambda: defaultdict(Cost))
    uncounted: Counter[str] = field(default_factory=Counter)


class Tracker:
    def __init__(self, root: Row, clock: Callable[[], float] = lambda: 0.0) -> None:
        self.in_backward = False
        self.accounts = {row: Account() for row in root.walk()}
        self._root, self._clock = root, clock
        self._thread = threading.get_ident()
        self._running: list[tuple[Row, float]] = []
        self._node_numbers, self._node_owners = [0], [root]
        self._rows: defaultdict[int, list[Row]] = defaultdict(list)
        for row in self.accounts:
            self._rows[id(row.module)].append(row)

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        with contextlib.ExitStack() as handles:
            for first, *_ in self._rows.values():
                module = first.module
                if isinstance(module, torch.jit.ScriptModule):  # these take no hooks
                    continue
                # First in and last out, so that the work of the user's hooks is the module's.
                handles.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                handles.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def __deepcopy__(self, memo: object) -> "Tracker":
        return self  # a model that copies a module copies its hooks, and so would copy us

    def charge(self, op: str, cost: Cost | None) -> None:
        account = self.accounts[self._current()]
        if cost is None:
            account.uncounted[op] += 1
        elif cost.flops:
            (account.backward if self.in_backward else account.forward)[op] += cost

    def _current(self) -> Row:
        if self._running:
            return self._running[-1][0]
        node = torch._C._current_autograd_node()
        if node is None:
            return self._root
        return self._node_owners[bisect.bisect_right(self._node_numbers, node._sequence_nr()) - 1]

    def _enter(self, module: nn.Module, args: Any) -> None:
        rows = self._rows.get(id(module))
        if threading.get_ident() != self._thread:  # a dispatch mode sees only its own thread
            self.accounts[rows[0] if rows else self._root].uncounted[OTHER_THREADS] += 1
        elif rows:  # a copy of a module carries its hooks, but has no row
            row = nearest(rows, self._current())
            self.accounts[row].calls += not self.in_backward
            self._running.append((row, self._clock()))
            self._note_owner()

    def _leave(self, module: nn.Module, args: Any, out: Any) -> None:
        is_ours = threading.get_ident() == self._thread
        if is_ours and self._running and self._running[-1][0].module is module:
            row, start = self._running.pop()
            if all(row is not outer for outer, _ in self._running):
                self.accounts[row].seconds += self._clock() - start
            self._note_owner()

    def _note_owner(self) -> None:
        owner = self._current()
        self._node_numbers.append(next_node_number())
        self._node_owners.append(owner)
