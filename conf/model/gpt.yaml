_target_: app.models.gpt.GPT # a decoder with tied embeddings and no biases
vocabulary: from_data # distinct tokens
context: from_data # the most tokens that it sees
layers: 4 # blocks of attention and an MLP
heads: 4 # of attention
width: 128 # of the stream between blocks
dropout: 0.0 # on the embeddings, the attention and each block's outputs
