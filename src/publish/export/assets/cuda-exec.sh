#!/bin/sh
# Runs a command in this module's image, with the GPU and this folder: cuda-exec python train.py
[ $# -gt 0 ] || set -- bash
self=$(readlink -f "$0")
root=${self%/bin/*}
# A Makefile that runs in the image may name the wrappers by their paths.
[ "${APPTAINER_CONTAINER-}" != "$root/image.sif" ] || exec "$@"
# The module's folder is bound so that -I$HPC_CUDA_INC means the same inside. Only an image of several toolkits has
# cuda-switch.
# shellcheck disable=SC2016
exec apptainer --silent exec --nv --bind "$root" "$root/image.sif" /bin/sh -c \
  '! command -v cuda-switch >/dev/null || eval "$(cuda-switch --env "$0")"; exec "$@"' "$(cat "$root/series")" "$@"
