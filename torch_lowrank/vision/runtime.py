"""Devices, precision, loaders and processes."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

# Imported late, as DDP would, this module keeps the process group alive and can abort the exit.
import torch.distributed.nn
from torch import Tensor, nn

from torch_lowrank.estimators.options import resolve_device


def pick_device(device: str | torch.device | None) -> torch.device:
    """The given device; by default this process's GPU if there is one, else the CPU."""
    if device is None:
        gpu = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        device = gpu if torch.cuda.is_available() else "cpu"
    return resolve_device(device, None)


def fast_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that `device` computes in natively, if any. Emulation would be slower."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return torch.bfloat16 if features.get("avx512_bf16") else None


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy on `device` that does not wait for the work queued there."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=tensor.is_cpu)


@contextmanager
def frozen(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """No gradients for these parameters until the block ends."""
    thawed = [
        parameter.requires_grad_(False) for parameter in parameters if parameter.requires_grad
    ]
    try:
        yield
    finally:
        for parameter in thawed:
            parameter.requires_grad_()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module gets its own mode back afterwards."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes if torchrun started this one and nobody has joined them yet."""
    ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if ours:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        if ours:
            dist.destroy_process_group()


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def share(tensors: Iterable[Tensor]) -> None:
    """Give every process the first one's values."""
    for tensor in tensors if dist.is_initialized() else ():
        if tensor.numel():
            values = tensor.contiguous()
            dist.broadcast(values, 0)
            tensor.copy_(values)


def is_main_process() -> bool:
    """False in all but one of the processes that torchrun starts."""
    return (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))) == 0


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU's and the device's random numbers, and restore them afterwards."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
