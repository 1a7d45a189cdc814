_target_: app.tasks.streamflow.Streamflow # squared error, and NSE for each basin
