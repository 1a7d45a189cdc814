_target_: lab.Ranked
