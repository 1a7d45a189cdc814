name: tf32 # fp32, with TF32 products and convolutions on GPUs that have them
