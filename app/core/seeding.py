"""Randomness as a function of position in the run, never of what was drawn before."""

import hashlib
import pickle
import random

import numpy as np
import torch


def derive(seed: int, *position: str | int) -> int:
    """A 63-bit seed. Sums such as seed + rank + worker would collide."""
    digest = hashlib.blake2b(repr((seed, *position)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def generator(seed: int, *position: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(derive(seed, *position))


def seed_host(seed: int) -> None:
    """torch, NumPy and `random`, cheaply enough for each sample, which torch.manual_seed is not."""
    torch.default_generator.manual_seed(seed)
    # NumPy and torch run the same generator, so the same 32 bits would give the same stream.
    np.random.seed((seed ^ (seed >> 32) ^ 0x9E3779B9) & 0xFFFFFFFF)
    random.seed(seed)


def only_torch_drew(seed: int) -> bool:
    """Whether NumPy and `random` are as `seed_host(seed)` left them. Asking seeds all three."""
    drawn = np.random.random(), random.random()
    seed_host(seed)
    return drawn == (np.random.random(), random.random())


def nothing_drew(seed: int) -> bool:
    """The same for torch too."""
    state = torch.get_rng_state()
    return only_torch_drew(seed) and torch.equal(state, torch.get_rng_state())


def generator_states() -> bytes:
    """Of the host's three, to tell whether anything has drawn from them."""
    states = torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()
    return pickle.dumps(states)


def set_generator_states(states: bytes) -> None:
    of_torch, of_numpy, of_random = pickle.loads(states)
    torch.set_rng_state(torch.from_numpy(of_torch))
    np.random.set_state(of_numpy)
    random.setstate(of_random)


def seed_all(seed: int, device: torch.device) -> None:
    seed_host(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
