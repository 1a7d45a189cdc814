# Takes every key of hydra-submitit-launcher. Nodes, tasks, GPUs and CPUs are derived.
defaults:
  - _samerun_slurm

_target_: hydra_plugins.samerun.Slurm # submits a job array
wait: true # false exits once the jobs are submitted
follow_up: null # with wait=false, sbatch options of the small job that reports, such as {partition: cpu}
submitit_folder: ${hydra.sweep.dir}/slurm # scripts and logs
max_num_timeout: 1000000 # requeue as often as it takes
