name: bf16-mixed # bf16 autocast
