# A base image for C++ and CUDA projects, with nvcc, the math libraries and all of their headers.
os: ubuntu 24.04
cuda: 13.0
