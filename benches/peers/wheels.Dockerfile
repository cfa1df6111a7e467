# A hand-written Dockerfile that installs nvcc and torch from wheels, on Debian.
# certificates.pem must hold the authorities that the Python index needs.
ARG BASE=debian:12
FROM $BASE
ARG DEBIAN_MIRROR
RUN rm -f /etc/apt/sources.list.d/debian.sources \
    && printf 'deb %s main\n' "$DEBIAN_MIRROR bookworm" "$DEBIAN_MIRROR bookworm-updates" \
        "$DEBIAN_MIRROR-security bookworm-security" > /etc/apt/sources.list \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates g++ make python3-dev python3-venv \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/venv/bin:$PATH
ARG PIP_INDEX_URL
RUN --mount=source=certificates.pem,target=/certificates.pem python3 -m venv /opt/venv \
    && pip install --no-cache-dir --cert /certificates.pem numpy 'torch==2.11.*' 'cuda-toolkit[nvcc,cccl]==13.0.*'
