_target_: lab.Spy
tag: ${hydra:job.override_dirname}
