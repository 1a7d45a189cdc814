defaults:
  - lstm

_target_: app.models.lstm.BasinEnsemble # several such LSTMs, scored by their mean
members: 3 # each adds the time of one
noise: 0.1 # on the standardised weather, in training
