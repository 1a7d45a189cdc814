model: {lr: 0.001, decay: 0, width: 64}
data: {root: data}
