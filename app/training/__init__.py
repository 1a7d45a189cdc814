"""The built-in training loop, and all that decides the weights. Read loop.py, then step.py.

No code in this package depends on which strategy (none, DDP or FSDP) is in use.
"""
