_target_: lightning.pytorch.loggers.WandbLogger # needs pip install wandb
project: samerun # the project that holds the runs
entity: null # your team; null is your own account
offline: false # keep it in the run's folder, for `wandb sync`
