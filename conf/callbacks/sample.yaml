sample:
  _target_: app.callbacks.sample.SampleText # logs a character model's text after each validation
  length: 300 # characters
  temperature: 0.8 # lower is more predictable
