_target_: app.schedules.Constant # the peak rate throughout
warmup_steps: 0 # steps of linear rise to the peak
