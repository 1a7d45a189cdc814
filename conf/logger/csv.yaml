_target_: lightning.pytorch.loggers.CSVLogger # writes csv/metrics.csv in the run's folder
