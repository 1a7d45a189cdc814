"""The engine: seeding, loading, gradients, ranks and checkpoints.

It takes plain arguments, such as modules, datasets, numbers and paths. It knows nothing of Hydra,
the config, the run folder or the terminal, and imports nothing of `app` but `app.errors`.
tests/core/plain_loop.py is a whole training loop that is written on it.
"""
