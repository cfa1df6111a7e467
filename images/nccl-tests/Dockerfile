# Written by cudabox: CUDA 12.9 on Ubuntu 24.04.
# The recipe has no lock, so versions are the newest that fit. Change the recipe, not this file.

ARG BASE=ubuntu:24.04

FROM ${BASE} AS build

# These apply only during the build
ARG DEBIAN_FRONTEND=noninteractive
ARG CUDABOX_BUILD=1

# Certificates and the host compiler
COPY Dockerfile.d/stage-build/generated-secrets /usr/lib/cudabox/generated-secrets
COPY Dockerfile.d/stage-build/zz-cudabox /etc/dpkg/dpkg.cfg.d/zz-cudabox
# hadolint ignore=DL3008
RUN printf '%s-invoke=/usr/lib/cudabox/generated-secrets %s\n' \
      pre before post after > /etc/dpkg/dpkg.cfg.d/cudabox-secrets \
 && apt-get update \
 && apt-get install --yes --no-install-recommends \
      ca-certificates \
      g++ \
      make \
 && rm -rf /var/lib/apt/lists/*

# NVIDIA's repository
ARG NVIDIA_MIRROR=https://developer.download.nvidia.com/compute/cuda/repos
ARG NVIDIA_KEY=EB693B3035CD5710E231E123A4B469963BF863CC
RUN /usr/lib/apt/apt-helper download-file \
      "${NVIDIA_MIRROR}/ubuntu2404/x86_64/3bf863cc.pub" /usr/share/keyrings/cuda-archive-keyring.asc \
 && echo "deb [signed-by=/usr/share/keyrings/cuda-archive-keyring.asc,${NVIDIA_KEY}] ${NVIDIA_MIRROR}/ubuntu2404/x86_64/ /" \
      > /etc/apt/sources.list.d/cuda.list \
 && printf 'Package: *\nPin: release l=NVIDIA CUDA\nPin-Priority: 600\n' > /etc/apt/preferences.d/cuda

# CUDA 12.9 (devel, from nvidia)
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      cuda-compiler-12-9 \
      cuda-cupti-dev-12-9 \
      cuda-libraries-12-9 \
      cuda-libraries-dev-12-9 \
      cuda-nvml-dev-12-9 \
      cuda-nvtx-12-9 \
 && update-alternatives --install /usr/local/cuda cuda /usr/local/cuda-12.9 129 \
 && update-alternatives --set cuda /usr/local/cuda-12.9 \
 && echo /usr/local/cuda-12.9/lib64 >> /etc/ld.so.conf.d/000-cuda.conf \
 && ldconfig \
 && rm -rf /var/lib/apt/lists/*
ENV CUDA_HOME="/usr/local/cuda" \
    PATH="/usr/local/cuda/bin:${PATH}" \
    LIBRARY_PATH="/usr/local/cuda/lib64/stubs"

# NCCL
# hadolint ignore=DL3008
RUN printf 'Package: libnccl*\nPin: version /.*cuda12/\nPin-Priority: 990\n' > /etc/apt/preferences.d/nccl \
 && apt-get update \
 && apt-get install --yes --no-install-recommends \
      libnccl2 \
      libnccl-dev \
 && apt-mark hold libnccl2 \
 && rm -rf /var/lib/apt/lists/*

# The recipe's apt packages
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      ibverbs-providers \
      libopenmpi-dev \
      openmpi-bin \
      openssh-client \
 && rm -rf /var/lib/apt/lists/*

# Variables for NVIDIA's runtime, CMake and torch
ENV NVIDIA_VISIBLE_DEVICES="all" \
    NVIDIA_DRIVER_CAPABILITIES="compute,utility" \
    NVIDIA_REQUIRE_CUDA="cuda>=12.0" \
    CUDAARCHS="90" \
    TORCH_CUDA_ARCH_LIST="9.0"

# Step 1 of the recipe
RUN mkdir /tmp/download && /usr/lib/apt/apt-helper download-file \
      https://github.com/NVIDIA/nccl-tests/archive/refs/tags/v2.16.4.tar.gz \
      /tmp/download/v2.16.4.tar.gz \
 && chmod 644 /tmp/download/v2.16.4.tar.gz \
 && mkdir -p /tmp \
 && mv /tmp/download/v2.16.4.tar.gz /tmp/source.tar.gz \
 && rmdir /tmp/download

# Step 2 of the recipe
RUN ["/bin/sh", "-ec", "mkdir /src && tar -xf /tmp/source.tar.gz --strip-components=1 -C /src\nmake -C /src -j MPI=1 MPI_HOME=/usr/lib/x86_64-linux-gnu/openmpi NVCC_GENCODE=\"-arch=sm_$CUDAARCHS\""]

FROM ${BASE}

# These apply only during the build
ARG DEBIAN_FRONTEND=noninteractive
ARG CUDABOX_BUILD=1

# Certificates
COPY Dockerfile.d/generated-secrets /usr/lib/cudabox/generated-secrets
COPY Dockerfile.d/zz-cudabox /etc/dpkg/dpkg.cfg.d/zz-cudabox
# hadolint ignore=DL3008
RUN printf '%s-invoke=/usr/lib/cudabox/generated-secrets %s\n' \
      pre before post after > /etc/dpkg/dpkg.cfg.d/cudabox-secrets \
 && apt-get update \
 && apt-get install --yes --no-install-recommends \
      ca-certificates \
 && rm -rf /var/lib/apt/lists/*

# NVIDIA's repository
ARG NVIDIA_MIRROR=https://developer.download.nvidia.com/compute/cuda/repos
ARG NVIDIA_KEY=EB693B3035CD5710E231E123A4B469963BF863CC
RUN /usr/lib/apt/apt-helper download-file \
      "${NVIDIA_MIRROR}/ubuntu2404/x86_64/3bf863cc.pub" /usr/share/keyrings/cuda-archive-keyring.asc \
 && echo "deb [signed-by=/usr/share/keyrings/cuda-archive-keyring.asc,${NVIDIA_KEY}] ${NVIDIA_MIRROR}/ubuntu2404/x86_64/ /" \
      > /etc/apt/sources.list.d/cuda.list \
 && printf 'Package: *\nPin: release l=NVIDIA CUDA\nPin-Priority: 600\n' > /etc/apt/preferences.d/cuda

# CUDA 12.9 (runtime, from nvidia)
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      cuda-libraries-12-9 \
 && update-alternatives --install /usr/local/cuda cuda /usr/local/cuda-12.9 129 \
 && update-alternatives --set cuda /usr/local/cuda-12.9 \
 && echo /usr/local/cuda-12.9/lib64 >> /etc/ld.so.conf.d/000-cuda.conf \
 && ldconfig \
 && rm -rf /var/lib/apt/lists/*
ENV CUDA_HOME="/usr/local/cuda" \
    PATH="/usr/local/cuda/bin:${PATH}"

# NCCL
# hadolint ignore=DL3008
RUN printf 'Package: libnccl*\nPin: version /.*cuda12/\nPin-Priority: 990\n' > /etc/apt/preferences.d/nccl \
 && apt-get update \
 && apt-get install --yes --no-install-recommends \
      libnccl2 \
 && apt-mark hold libnccl2 \
 && rm -rf /var/lib/apt/lists/*

# The recipe's apt packages
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      ibverbs-providers \
      openmpi-bin \
      openssh-client \
 && rm -rf /var/lib/apt/lists/*

# Variables for NVIDIA's runtime, CMake and torch
ENV NVIDIA_VISIBLE_DEVICES="all" \
    NVIDIA_DRIVER_CAPABILITIES="compute,utility" \
    NVIDIA_REQUIRE_CUDA="cuda>=12.0" \
    CUDAARCHS="90" \
    TORCH_CUDA_ARCH_LIST="9.0"

# Step 1 of the recipe
COPY --from=build /src/build/*_perf /usr/local/bin/

# What this image was made from
COPY Dockerfile.d/recipe.yaml /usr/share/cudabox/recipe.yaml
