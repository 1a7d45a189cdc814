_target_: lab.Cramped
