_target_: app.data.characters.Characters # a text file, one token a character
root: ${paths.data}/tinyshakespeare.txt # any UTF-8 file
context: 64 # characters in a window
val_fraction: 0.1 # the end of the text that is held out for validation
