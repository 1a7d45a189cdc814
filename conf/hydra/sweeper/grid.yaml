_target_: hydra_plugins.samerun.Grid # every combination of the swept values
params: null # sweeps written in a config, as for Hydra's basic sweeper
