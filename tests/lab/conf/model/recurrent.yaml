_target_: lab.Recurrent
