# A small image with nvcc that builds in a minute or two. It needs no registry, no NVIDIA server and no GPU.
os: debian 12
base: bootstrap
cuda:
  version: 13.0
  from: wheels
  profile: compiler
