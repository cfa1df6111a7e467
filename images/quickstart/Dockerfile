# Written by cudabox: CUDA 13.0 on Debian 12.
# The recipe has no lock, so versions are the newest that fit. Change the recipe, not this file.

ARG BASE=debian:12-slim
FROM ${BASE}

# These apply only during the build
ARG DEBIAN_FRONTEND=noninteractive
ARG CUDABOX_BUILD=1

# Certificates and the host compiler
COPY Dockerfile.d/generated-secrets /usr/lib/cudabox/generated-secrets
COPY Dockerfile.d/zz-cudabox /etc/dpkg/dpkg.cfg.d/zz-cudabox
# hadolint ignore=DL3008
RUN find /etc/apt \( -name sources.list -o -name debian.sources \) -exec sed -i 's/ main$/ main contrib non-free/' {} + \
 && printf '%s-invoke=/usr/lib/cudabox/generated-secrets %s\n' \
      pre before post after > /etc/dpkg/dpkg.cfg.d/cudabox-secrets \
 && apt-get update \
 && apt-get install --yes --no-install-recommends \
      ca-certificates \
      g++ \
      make \
 && rm -rf /var/lib/apt/lists/*

# Python 3.11
# hadolint ignore=DL3008
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      python3-venv \
 && /usr/bin/python3 -m venv /opt/venv \
 && rm -rf /var/lib/apt/lists/*
ENV VIRTUAL_ENV="/opt/venv" \
    PATH="/opt/venv/bin:${PATH}"

# CUDA 13.0 (compiler, from wheels)
ARG PIP_INDEX_URL
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --no-compile --target /tmp/wheels \
      'cuda-toolkit[cccl,crt,cudart,nvcc,nvvm]==13.0.*' \
 && mkdir -p /usr/local/cuda-13.0 \
 && for folder in /tmp/wheels/nvidia/*/; do cp -alf "$folder". /usr/local/cuda-13.0 || exit; done \
 && ln -s lib /usr/local/cuda-13.0/lib64 \
 && for file in /usr/local/cuda-13.0/lib/*.so.*; do ln -sf "${file##*/}" "${file%%.so.*}.so"; done \
 && find /usr/local/cuda-13.0/ -name '*_static*.a' ! -name libcudart_static.a ! -name libnvptxcompiler_static.a -delete \
 && update-alternatives --install /usr/local/cuda cuda /usr/local/cuda-13.0 130 \
 && update-alternatives --set cuda /usr/local/cuda-13.0 \
 && echo /usr/local/cuda-13.0/lib64 >> /etc/ld.so.conf.d/000-cuda.conf \
 && ldconfig \
 && rm -rf /tmp/wheels
ENV CUDA_HOME="/usr/local/cuda" \
    PATH="/usr/local/cuda/bin:${PATH}" \
    LIBRARY_PATH="/usr/local/cuda/lib64/stubs"

# Variables for NVIDIA's runtime, CMake and torch
ENV NVIDIA_VISIBLE_DEVICES="all" \
    NVIDIA_DRIVER_CAPABILITIES="compute,utility" \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0"

# What this image was made from
COPY Dockerfile.d/recipe.yaml /usr/share/cudabox/recipe.yaml
