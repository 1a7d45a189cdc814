# For samples that are read or decoded one at a time.
defaults:
  - default

num_workers: 4 # loading processes a rank
prefetch_factor: 4 # micro-batches that each worker loads ahead
