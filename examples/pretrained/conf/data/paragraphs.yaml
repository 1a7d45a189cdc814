_target_: finetune.Paragraphs
root: ??? # a UTF-8 text file, with blank lines between paragraphs
tokenizer: ${model.name}
length: 64 # the most tokens in a sample
val_fraction: 0.02
