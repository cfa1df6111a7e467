# A C++ and CUDA program that is compiled in a stage with nvcc, and shipped in an image with only the CUDA runtime.
os: ubuntu 24.04
cuda: {version: 13.0, profile: runtime}
targets: [L4, H100]
stages:
  build:
    cuda: {profile: devel}
    apt: [cmake]
    steps:
      - {copy: engine, to: /src}
      - run: cmake -S /src -B /build -DCMAKE_BUILD_TYPE=Release && cmake --build /build
steps:
  - {copy: /build/engine, from: build, to: /usr/local/bin/}
image: {user: engine, entrypoint: [engine]}
checks:
  - {name: engine, run: engine}
