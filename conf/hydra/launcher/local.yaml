_target_: hydra_plugins.samerun.Local # jobs on this machine, each in a process of its own
parallel: 1 # jobs at once, or auto for as many as have GPUs or cores of their own
