# @package _global_
defaults:
  - runoff
  - override /model: lstm_ensemble

data:
  window: 180 # days; it validates as well as a year, in half the time
