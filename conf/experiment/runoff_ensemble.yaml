# @package _global_
defaults:
  - runoff
  - override /model: lstm_ensemble
