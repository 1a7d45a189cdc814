name: auto # DDP where there are several GPUs or nodes, or `devices` asks for more; else plain torch
