"""A closure as a function of the parameters alone, for the length of one step."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

Buffers = dict[tuple[nn.Module, str], Tensor]


class Objective:
    """Evaluates `closure` once, then at trial points with the same random numbers and buffers.

    Under `DistributedDataParallel` each value is the mean over the processes, as the gradient is.
    Without `module`, the modules are those that the first evaluation calls.
    """

    def __init__(
        self, closure: Callable[[], Any], params: list[Tensor], module: nn.Module | None
    ) -> None:
        self._closure, self._params, self._module = closure, params, module
        self._devices = {p.device for p in params if not p.is_cpu}
        self._thread = threading.get_ident()
        # The step itself runs without autocast. The closure gets the caller's setting back.
        self._device_type = params[0].device.type
        self._autocast = torch.is_autocast_enabled(self._device_type)
        self._seen: set[nn.Module] = set()
        self._parallel: DistributedDataParallel | None = None
        self._before: Buffers = {}

    def start(self) -> Tensor:
        """The loss at the current point. It leaves the gradients in the parameters."""
        self._random_before = self._random_state()
        if self._module is not None:
            self._watch(self._module)
        # Lightning, for one, wraps the module that its user knows.
        wrapped = self._parallel is None and distributed.is_available()
        search = self._module is None or (wrapped and distributed.is_initialized())
        with register_module_forward_pre_hook(self._on_forward) if search else nullcontext():
            loss = self._evaluate(with_grad=True)
        trainable = [p for p in self._params if p.requires_grad]
        if trainable and all(p.grad is None for p in trainable):
            raise ValueError("the closure must call backward on the loss: it left no gradient")
        self._random_after = self._random_state()
        self._draws = not all(map(torch.equal, self._random_before, self._random_after))
        self._after = {
            (module, name): buffer.clone()
            for module in self._seen
            for name, buffer in module.named_buffers(recurse=False)
            if not _unchanged(buffer, self._before.get((module, name)))
        }
        self._before = {key: self._before.get(key, value) for key, value in self._after.items()}
        return loss

    def trial(self, with_grad: bool) -> float:
        """The loss at the current point. Gradients, buffers and the random state stay put."""
        grads = [parameter.grad for parameter in self._params]
        self._restore(self._random_before, self._before)
        try:
            return float(self._evaluate(with_grad))
        finally:
            self._restore(self._random_after, self._after)
            for parameter, grad in zip(self._params, grads, strict=True):
                parameter.grad = grad

    def _evaluate(self, with_grad: bool) -> Tensor:
        for parameter in self._params:
            parameter.grad = None
        autocast = torch.autocast(self._device_type) if self._autocast else nullcontext()
        try:
            with torch.set_grad_enabled(with_grad), autocast:
                loss = self._closure()
        finally:
            torch.clear_autocast_cache()  # it holds casts of weights that are about to change
        if loss is None:
            raise ValueError("the closure must return the loss, got None")
        loss = loss.detach() if isinstance(loss, Tensor) else self._params[0].new_tensor(loss)
        if self._parallel is not None:
            group = self._parallel.process_group
            loss = loss / distributed.get_world_size(group)
            distributed.all_reduce(loss, group=group)
        return loss

    def _on_forward(self, module: nn.Module, _: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self._thread:
            self._watch(module)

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

    def _restore(self, random: list[Tensor], buffers: Buffers) -> None:
        if self._draws:
            torch.set_rng_state(random[0])
            for device, state in zip(self._devices, random[1:], strict=True):
                torch.get_device_module(device).set_rng_state(state, device)
        for key, value in buffers.items():
            if (buffer := getattr(*key)).shape == value.shape:
                buffer.copy_(value)
            else:
                setattr(*key, value.clone())


def _unchanged(buffer: Tensor, before: Tensor | None) -> bool:
    if nn.parameter.is_lazy(buffer):  # its module has not run
        return True
    return before is not None and buffer.layout == torch.strided and torch.equal(buffer, before)
