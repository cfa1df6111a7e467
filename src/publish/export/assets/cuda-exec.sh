#!/bin/sh
# Runs a command in this module's image, with the GPU and this folder: cuda-exec python train.py
[ $# -gt 0 ] || set -- bash
self=$(readlink -f "$0")
root=${self%/bin/*}
# Run directly if already in the image, where a Makefile may call the wrappers by their paths.
[ "${APPTAINER_CONTAINER-}" != "$root/image.sif" ] || exec "$@"
# The module's folder is bound so that -I$HPC_CUDA_INC also works inside the image. Only an image
# with several toolkits has cuda-switch.
# shellcheck disable=SC2016
exec apptainer --silent exec --nv --bind "$root" "$root/image.sif" /bin/sh -c \
  '! command -v cuda-switch >/dev/null || eval "$(cuda-switch --env "$0")"; exec "$@"' "$(cat "$root/series")" "$@"
