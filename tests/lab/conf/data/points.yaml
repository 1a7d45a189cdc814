train:
  _target_: lab.Points
  size: 23
  noise: 0.0
  generator: global
val:
  _target_: lab.Points
  size: 13
  offset: 1
