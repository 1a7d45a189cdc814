_target_: app.schedules.Cosine # half a cosine from the peak down to the floor
warmup_steps: 0 # steps of linear rise to the peak
floor: 0.0 # where the decay ends, as a share of the peak
