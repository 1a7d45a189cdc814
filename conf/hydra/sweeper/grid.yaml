_target_: hydra_plugins.samerun.Grid # every combination of the swept values
zip: null # swept keys whose values go in pairs, such as [dataloader.batch_size,optimizer.lr]
params: null # sweeps written in a config, as for Hydra's basic sweeper
