diary: {_target_: lab.Diary}
prober: {_target_: lab.Prober}
