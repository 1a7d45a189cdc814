train: {_target_: lab.Slow, wait: 0.005, work: 0.0, noise: 0.1}
