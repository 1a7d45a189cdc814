eval_batch_size: null # samples in one evaluation pass of a rank, or auto; null is the micro-batch size
num_workers: 0 # loading processes a rank, or auto; 0 is the fastest for data in memory
pin_memory: true # page-lock batches on their way to a GPU
prefetch_factor: 2 # micro-batches that each worker loads ahead
persistent_workers: true # keep the workers between epochs
cache: false # keep samples that draw nothing in memory, for later epochs and validations
cache_gigabytes: null # its limit on a node; null is a quarter of the free memory
