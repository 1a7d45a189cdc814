steps: {_target_: lab.Steps}
