# Inference of ONNX models with TensorRT and ONNX Runtime. Every package is a build for this CUDA version.
os: ubuntu 24.04
cuda: {version: 12.9, profile: runtime}
cudnn: 9
tensorrt: 10
frameworks: [onnxruntime]
targets: [L4]
