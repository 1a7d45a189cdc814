_target_: hydra_plugins.samerun.Local # one job after another, each in a process of its own
