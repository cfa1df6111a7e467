#!/bin/sh
# Runs in an image, and prints two tar archives with what a host needs of the toolkit at $1: its
# headers, its libraries, and a wrapper for each program. If $2 is true, cuDNN and NCCL are added.
set -eu
home=$1 is_default=$2
cd "$(mktemp -d)"
mkdir -p files/bin files/include files/lib64 links/lib64

# Lists the files of the distribution's toolkit that match $1. They are in the system's folders.
of_distro() {
  # shellcheck disable=SC2016
  dpkg-query --show --showformat='${source:Package} ${binary:Package}\n' |
    sed -nE 's/^(nvidia-cuda-toolkit|cub|libthrust|cccl) //p' | xargs -r dpkg-query --listfiles | grep -x "$1" || true
}

header() {
  [ ! -e "$1" ] || [ -e "files/include/${1##*/}" ] || ln -s "$1" files/include/
}

library() {
  [ -e "$1" ] || return 0
  real=$(readlink -f "$1")
  [ -e "files/lib64/${real##*/}" ] || ln -s "$real" files/lib64/
  [ "${1##*/}" = "${real##*/}" ] || ln -sfn "${real##*/}" "links/lib64/${1##*/}"
}

program() {
  # The links that choose nvcc's compiler would hide the host's own.
  case ${1##*/} in gcc | cc | g++ | c++ | *.profile) return ;; esac
  [ -f "$1" ] && [ -x "$1" ] || return 0
  cat >"files/bin/${1##*/}" <<'END'
#!/bin/sh
self=$(readlink -f "$0")
exec "${self%/*}/cuda-exec" "${self##*/}" "$@"
END
  chmod 755 "files/bin/${1##*/}"
}

for file in "$home"/include/*; do header "$file"; done
for file in "$home"/lib64/*; do library "$file"; done
for file in "$home"/bin/*; do program "$file"; done
if [ -L "$home/lib64/stubs" ] || [ -z "$(ls "$home/lib64/")" ]; then
  for file in $(of_distro '/usr/include/[^/]*'); do header "$file"; done
  for file in $(of_distro '/usr/lib/[^/]*-linux-gnu/lib[^/]*'); do library "$file"; done
  for file in $(of_distro '/usr/bin/[^/]*'); do program "$file"; done
fi
# cuDNN and NCCL are built for the default toolkit.
if [ "$is_default" = true ]; then
  for name in cudnn nccl; do
    for file in /usr/local/include/"$name"*.h /usr/include/"$name"*.h; do header "$file"; done
    for file in /usr/local/lib/lib"$name"* /usr/lib/*-linux-gnu/lib"$name"*; do library "$file"; done
  done
fi

tar -c --dereference --ignore-failed-read --mode=a+rX,u+w -C files .
tar -c -C links .
