name: 32-true # fp32 throughout, with TF32 off
