os: ubuntu 24.04
cuda:
  version: "12.9"
  profile: runtime
nccl: latest
targets:
- H100
apt:
- openmpi-bin
- openssh-client
- ibverbs-providers
stages:
  build: null
steps:
- copy: /src/build/*_perf
  from: build
  to: /usr/local/bin/
checks:
- name: all-reduce
  run: all_reduce_perf -g 2
  gpus: "2"
