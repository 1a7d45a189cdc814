train: # one split
  _target_: app.data.tokens.Tokens # flat files of token numbers
  files: ${paths.data}/train.bin # a file, a folder, a pattern or a list of them
  dtype: uint16 # of a token
  context: 1024 # tokens in a window
  vocabulary: 50304 # above the highest token
val: # one split
  _target_: app.data.tokens.Tokens # likewise
  files: ${paths.data}/val.bin # likewise
  dtype: ${..train.dtype} # as in training
  context: ${..train.context} # as in training
  vocabulary: ${..train.vocabulary} # as in training
