# torch and TensorFlow in one Python environment, with the CUDA toolkit and cuDNN for compiling your own code.
os: ubuntu 24.04
cuda: 12.9
cudnn: 9
frameworks: [torch, tensorflow]
