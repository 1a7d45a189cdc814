_target_: lab.Tempered
