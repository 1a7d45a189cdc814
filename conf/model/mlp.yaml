_target_: app.models.mlp.MLP # linear layers with ReLU
input_shape: from_data # the shape of one input
outputs: from_data # classes, or values in one target
hidden: [256] # the width of each hidden layer
dropout: 0.0 # after each hidden layer
