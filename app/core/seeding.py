"""Seeds that depend on the position in the run, and never on what was drawn before."""

import hashlib
import pickle
import random

import numpy as np
import torch


def derive(seed: int, *position: str | int) -> int:
    """Return a 63-bit seed for a position in the run, such as a step and a micro-batch.

    It is a hash, because sums such as seed + rank + worker would collide.
    """
    digest = hashlib.blake2b(repr((seed, *position)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator(seed: int, *position: str | int) -> torch.Generator:
    """Return a new CPU generator that is seeded for this position in the run."""
    return torch.Generator().manual_seed(derive(seed, *position))


def seed_host(seed: int) -> None:
    """Seed the CPU generators of torch, NumPy and `random`.

    Unlike `torch.manual_seed`, this is cheap enough to call for each sample.
    """
    torch.default_generator.manual_seed(seed)
    # NumPy and torch use the same algorithm, so the same 32-bit seed would give the same stream.
    np.random.seed((seed ^ (seed >> 32) ^ 0x9E3779B9) & 0xFFFFFFFF)
    random.seed(seed)


def only_torch_drew(seed: int) -> bool:
    """Tell whether NumPy and `random` are still as `seed_host(seed)` left them.

    As a side effect, this seeds all three generators again, and draws from those two.
    """
    drawn = np.random.random(), random.random()
    seed_host(seed)
    return drawn == (np.random.random(), random.random())


def nothing_drew(seed: int) -> bool:
    """Tell whether torch, NumPy and `random` are all still as `seed_host(seed)` left them.

    It has the same side effect as `only_torch_drew`.
    """
    state = torch.get_rng_state()
    return only_torch_drew(seed) and torch.equal(state, torch.get_rng_state())


def generator_states() -> bytes:
    """Return the pickled states of the three CPU generators, to compare or to restore."""
    states = torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()
    return pickle.dumps(states)


def set_generator_states(states: bytes) -> None:
    torch_state, numpy_state, random_state = pickle.loads(states)
    torch.set_rng_state(torch.from_numpy(torch_state))
    np.random.set_state(numpy_state)
    random.setstate(random_state)


def seed_all(seed: int, device: torch.device) -> None:
    """Seed the CPU generators and, if the device is a GPU, the current GPU's."""
    seed_host(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
