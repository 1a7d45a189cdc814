_target_: app.tasks.regression.Regression # mean squared error on (inputs, targets)
