_target_: lab.Net
width: 7
dropout: 0.0
norm: false
fault: null
