_target_: finetune.pretrained
name: distilbert/distilgpt2 # on the Hugging Face hub, or a folder
frozen: [transformer.wte.*, transformer.wpe.*] # patterns of parameter names; these are the embeddings
