_target_: app.models.lstm.BasinLSTM # from weather and a basin to its streamflow
features: from_data # values of weather a day
basins: from_data # the length of the one-hot input
hidden: 64 # the size of its state
dropout: 0.3 # before the last layer
forget_bias: 3.0 # the forget gate's first bias
