# A hand-written Dockerfile that installs Debian's own CUDA toolkit.
ARG BASE=debian:12
FROM $BASE
ARG DEBIAN_MIRROR
RUN rm -f /etc/apt/sources.list.d/debian.sources \
    && printf 'deb %s main contrib non-free\n' "$DEBIAN_MIRROR bookworm" "$DEBIAN_MIRROR bookworm-updates" \
        "$DEBIAN_MIRROR-security bookworm-security" > /etc/apt/sources.list \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends nvidia-cuda-toolkit \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
