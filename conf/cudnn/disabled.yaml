name: disabled # torch's native kernels instead of cuDNN
