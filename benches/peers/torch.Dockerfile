# A hand-written Dockerfile that installs the CUDA toolkit, cuDNN and torch.
# keys.asc must hold the key of NVIDIA's repository.
ARG BASE=ubuntu:24.04
FROM $BASE
ARG UBUNTU_MIRROR NVIDIA_MIRROR
COPY keys.asc /etc/apt/trusted.gpg.d/
RUN rm -f /etc/apt/sources.list.d/ubuntu.sources \
    && printf 'deb %s\n' "$UBUNTU_MIRROR noble main" "$NVIDIA_MIRROR/ubuntu2404/x86_64 /" > /etc/apt/sources.list \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        python3-venv cuda-compiler-13-0 cuda-libraries-dev-13-0 libcudnn9-dev-cuda-13 \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:/usr/local/cuda/bin:$PATH
ARG PYTHON_INDEX
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir --index-url "$PYTHON_INDEX" numpy torch
