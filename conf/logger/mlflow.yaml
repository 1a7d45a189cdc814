_target_: lightning.pytorch.loggers.MLFlowLogger # needs pip install mlflow
experiment_name: samerun # the experiment that holds the runs
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,'sqlite:///mlflow.db'} # a server, or a local store
