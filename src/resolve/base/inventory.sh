#!/bin/sh
# Prints the CUDA, cuDNN and Python of an image as `label: value` lines.
# $1 is the source of inventory.py.

home=$(readlink -f /usr/local/cuda)
nvcc=$(command -v nvcc || command -v "$home/bin/nvcc") && echo "nvcc: $("$nvcc" --version | sed -n 's/.*release //p')"
for file in "$home"/lib64/libcudart.so.*; do
  [ -e "$file" ] || continue
  case $home in *-*.*) echo "runtime: ${home##*-}" ;; *) echo "runtime: $(readlink -f "$file" | sed 's/.*\.so\.//')" ;; esac
done
echo "stated: ${CUDA_VERSION-}"
case $home in *-*.*) echo "home: ${home##*-}" ;; esac

# A wheel's library has no version in its name, so the version is read from its header.
for file in $(PATH=$PATH:/sbin ldconfig -p | sed -n 's/.*libcudnn\.so\.[0-9].* => //p'); do
  file=$(readlink -f "$file")
  header=${file%/*}/../include/cudnn_version.h
  version=$(sed -n 's/^#define CUDNN_\(MAJOR\|MINOR\|PATCHLEVEL\) *//p' "$header" 2>/dev/null | paste -sd.)
  case $file in *.so.*.*) version= ;; esac
  echo "cudnn: ${version:-${file##*.so.}}"
done

[ -e /opt/venv/pyvenv.cfg ] && echo "venv: "
for file in ${PIP_CONSTRAINT-} ${UV_CONSTRAINT-}; do
  printf '%s\n' "$(sed 's/[[:space:]]#.*//; s/^/constraint: /' "$file" 2>/dev/null)"
done
python=$(command -v /opt/venv/bin/python3 || command -v python3 || command -v python) && cd / && "$python" -B -c "$1"
echo "end: "
