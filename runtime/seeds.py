"""Seeds for torch's own random ops, which take them on the host."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils.weak import WeakIdKeyDictionary

_GENERATOR = threading.RLock()  # simulated ranks share it
# By storage, as autograd hands a saved tensor back as another object.
_KNOWN = WeakIdKeyDictionary()


def draw_seed() -> int:
    """From torch's CPU generator, which `torch.manual_seed` sets and no GPU is waited for."""
    with _GENERATOR:
        return int(torch.randint(2**63 - 1, (), device="cpu"))


def derived(seed: int, *numbers: int) -> int:
    """Another seed for each list of numbers. Python hashes integers alike in every process."""
    return hash((seed, *numbers)) % 2**63


def seed_tensor(seed: int, device: torch.device) -> torch.Tensor:
    """One whose value `on_host` gives without waiting for the device."""
    tensor = torch.full((), seed, dtype=torch.int64, device=device)
    _KNOWN[tensor.untyped_storage()] = seed
    return tensor


def on_host(seed: torch.Tensor) -> int:
    known: int | None = _KNOWN.get(seed.untyped_storage())  # type: ignore[no-untyped-call]
    return int(seed) if known is None else known


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """torch draws from this seed's start meanwhile, and goes on afterwards as if it had not."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    with _GENERATOR:
        states = [generator.get_state() for generator in generators]
        try:
            for generator in generators:
                generator.manual_seed(seed)
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
