os: ubuntu 24.04
cuda:
  version: "13.0"
  profile: runtime
targets:
- L4
- H100
stages:
  build: null
steps:
- copy: /build/engine
  from: build
  to: /usr/local/bin/
image:
  user: engine
  entrypoint:
  - engine
checks:
- name: engine
  run: engine
