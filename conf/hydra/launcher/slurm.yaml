# Takes every key of hydra-submitit-launcher. Nodes, tasks, GPUs and CPUs are derived.
defaults:
  - submitit_slurm

_target_: hydra_plugins.samerun.Slurm # submits a job array, and waits for it
submitit_folder: ${hydra.sweep.dir}/slurm # scripts and logs
max_num_timeout: 1000000 # requeue as often as it takes
