_target_: lab.Troubled
trouble: null
weighted: false
