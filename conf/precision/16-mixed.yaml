name: 16-mixed # fp16 autocast with loss scaling
