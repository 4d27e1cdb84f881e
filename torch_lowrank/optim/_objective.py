"""A closure as a function of the parameters alone, for the length of one step."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel


class Objective:
    """Evaluates `closure` once, then at trial points with the same random numbers and buffers.

    Under `DistributedDataParallel` each value is the mean over the processes, as the gradient is.
    Without `module`, the modules are those that the first evaluation calls.
    """

    def __init__(
        self, closure: Callable[[], Any], params: list[Tensor], module: nn.Module | None
    ) -> None:
        self._closure, self._params, self._module = closure, params, module
        self._devices = {p.device for p in params if p.device.type not in ("cpu", "meta")}
        self._seen: set[nn.Module] = set()
        self._parallel: DistributedDataParallel | None = None
        self._before: dict[tuple[nn.Module, str], Tensor] = {}
        self._after: dict[tuple[nn.Module, str], Tensor] = {}

    def start(self) -> Tensor:
        """The loss at the current point, with gradients."""
        self._random_before = self._random_state()
        if self._module is None:
            thread = threading.get_ident()

            def watch(module: nn.Module, _: Any) -> None:
                if not torch.compiler.is_compiling() and threading.get_ident() == thread:
                    self._watch(module)

            with register_module_forward_pre_hook(watch):
                loss = self._evaluate(with_grad=True)
        else:
            self._watch(self._module)
            loss = self._evaluate(with_grad=True)
        self._random_after = self._random_state()
        self._after = {key: getattr(*key).clone() for key in self._before}
        return loss

    def trial(self, with_grad: bool) -> float:
        """The loss at the current point. The random state and the buffers do not advance."""
        self._restore(self._random_before, self._before)
        try:
            return float(self._evaluate(with_grad))
        finally:
            self._restore(self._random_after, self._after)

    def _evaluate(self, with_grad: bool) -> Tensor:
        for parameter in self._params:
            parameter.grad = None
        with torch.set_grad_enabled(with_grad):
            loss = self._closure()
        if loss is None:
            raise ValueError("the closure must return the loss, got None")
        loss = loss.detach() if isinstance(loss, Tensor) else self._params[0].new_tensor(loss)
        if self._parallel is not None:
            group = self._parallel.process_group
            loss = loss / distributed.get_world_size(group)
            distributed.all_reduce(loss, group=group)
        return loss

    def _watch(self, root: nn.Module) -> None:
        # `named_modules` skips and extends the set that it is given.
        for _, module in root.named_modules(self._seen):
            if isinstance(module, DistributedDataParallel):
                self._parallel = module
            for name, buffer in module.named_buffers(recurse=False):
                if not nn.parameter.is_lazy(buffer):
                    self._before[module, name] = buffer.clone()

    def _random_state(self) -> list[Tensor]:
        others = [torch.get_device_module(d).get_rng_state(d) for d in self._devices]
        return [torch.get_rng_state(), *others]

    def _restore(self, random: list[Tensor], buffers: dict[tuple[nn.Module, str], Tensor]) -> None:
        torch.set_rng_state(random[0])
        for device, state in zip(self._devices, random[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)
        for key, value in buffers.items():
            buffer = getattr(*key)
            if buffer.shape == value.shape and buffer.is_contiguous():
                buffer.copy_(value)
            else:
                setattr(*key, value.clone())
