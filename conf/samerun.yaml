defaults:
  - schema
  - _self_
  - resumed_batch: null # the batch of the run that `resume=` names, beneath any `dataloader=`
  - strategy: none
  - precision: 32-true
  - cudnn: fast
  - dataloader: default
  - task: classification
  - data: digits
  - model: mlp
  - optimizer: adamw
  - scheduler: cosine
  - callbacks: none
  - logger: none
  - resume: null # app/resuming.py fills this group from the runs that `resume=` names
  - experiment: null
  - debug: null
  - override hydra/launcher: local
  - override hydra/sweeper: grid
  - override hydra/job_logging: warnings

mode: train # train, eval, predict, verify, tune, profile or replay
name: null # the folder under outputs/; repeating a named command continues its run
script: null # a Python file with a loop of its own and a samerun.Session
args: {} # the script's flags: +args.lr=0.1 reaches it as --lr 0.1
resume: null # a run folder or checkpoint to start a new run from
code: current # current, or stored to run the copy in the run's code/
init: null # a weights file or run folder to start from, at step 0
init_skip: [] # patterns of the tensors that `init` leaves as built, such as [head.*]
init_rename: null # new beginnings for the names in `init`, such as {encoder: backbone}
seed: 0 # all randomness follows from it
exact: false # the same bits on any number of ranks
portable: false # the same bits on any x86 processor with AVX2; implies exact
batch_norm: micro_batch # what batch norm takes its statistics over: micro_batch or global
safeguards: error # for code that would break a promise: error, warn or off
objective: val/loss # picks the best weights, and is returned to Hydra
goal: null # min or max; needed for any objective but a loss
imports: [] # modules that every process imports first, such as those that register resolvers
optimizers: null # several optimizers by name, in place of `optimizer`

accelerator: auto # auto, cpu or gpu
devices: auto # ranks a node: auto, a count, or GPU ids such as [0,2]
nodes: 1 # machines
threads: null # CPU threads a rank; null shares the cores among the ranks, or is 1 if exact
channels_last: false # keep images and convolution weights in NHWC order
compile: false # run the model and the task through torch.compile

train:
  epochs: 20 # passes over the training data
  max_steps: null # optimizer steps; rules over epochs when set
  clip_norm: null # the largest norm of the whole gradient
  patience: null # stop after this many validations without a better objective
  ema: null # the decay of an average of the weights, which is then validated and stored
  validate_every: null # steps between validations; null validates after each epoch
  checkpoint_every: null # steps between checkpoints; null saves every five minutes
  keep_every: null # steps between checkpoints that are kept for good
  stop_at: null # pause at this step, under the schedule of the whole length
  stall_seconds: 1800 # fail a run that makes no progress for so long; null never does
  log_every: 20 # steps between logged steps
  max_bad_steps: 0 # steps in a row that may be skipped for a loss or gradient that is not finite
  updates: null # names of `optimizers` that each get passes of their own, in this order
  scheduler_interval: null # step or epoch: when one of torch's schedulers advances

tune:
  seconds: 60 # the time that mode=tune may spend on trials

profile:
  steps: 3 # steps in the trace of mode=profile

replay:
  step: null # the step that mode=replay examines, counted from 1

paths: # places, which may change when a run is continued; add your own
  data: data # where data sets are kept

dataloader:
  batch_size: 64 # samples in one optimizer step, over all ranks
  micro_batch_size: null # most samples in one forward pass, or auto; null is a rank's whole share
  drop_last: false # leave out an epoch's last, short batch
  shuffle: samples # the order of an epoch: samples, shards for large data, or none for the dataset's
  streams: 8 # with shuffle=shards, parts of a batch that each read shards of their own
  shuffle_window: 4 # with shuffle=shards, shards that a stream mixes at a time

strategy:
  recompute: false # keep only each block's inputs, and compute its activations again in backward
  blocks: null # class names of the blocks of FSDP and recompute; null takes the items of containers

hydra:
  job:
    name: samerun # shown by launchers
  callbacks:
    imports:
      _target_: app.launch.imports.ImportFirst # acts on the key `imports`
  output_subdir: null # Hydra would overwrite .hydra/ before a run can be refused
  run:
    dir: ${run_folder:${name}} # outputs/<name>, or a dated folder
  sweep:
    dir: ${run_folder:${name}} # likewise
    subdir: ${job_folder:${hydra.job.override_dirname}} # the swept values
