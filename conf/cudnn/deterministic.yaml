name: deterministic # deterministic algorithms only, in cuDNN and in the rest of torch
