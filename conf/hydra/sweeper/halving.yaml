_target_: hydra_plugins.samerun.Halving # a grid, of which only the best third goes on at each rung
rungs: null # steps, or fractions of a job's length; null is a ninth and a third
over: [seed] # jobs that differ only in these keys are one setting, judged by their mean
zip: null # swept keys whose values go in pairs, such as [dataloader.batch_size,optimizer.lr]
params: null # sweeps written in a config, as for Hydra's basic sweeper
