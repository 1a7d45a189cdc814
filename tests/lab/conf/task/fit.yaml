_target_: lab.fit
_partial_: true
weighted: false
