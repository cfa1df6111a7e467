#!/usr/bin/env bash
# Usage: reproduce.sh BINARY OTHER_DOCKER_HOST [VARIABLE=VALUE]...
# Builds one lock twice from empty caches, and fails unless the layers are equal. The second build
# has another Docker host, time zone and umask, and the variables given, which should name other
# mirrors. The script needs 30 GB of disk.
set -euo pipefail
cudabox=$(realpath "$1")
other_host=$2
shift 2
cd "$(mktemp -d)"
export CUDABOX_CACHE=$PWD/cache
cat >cudabox.yaml <<'RECIPE'
name: cudabox-reproduced
os: debian 12
base: bootstrap
cuda: {version: 13.0, from: wheels, profile: compiler}
frameworks: [torch]
apt: [openssh-client, fontconfig, ca-certificates]
RECIPE

layers() {
    "$cudabox" build --no-verify "${@:2}"
    docker version --format 'Docker {{.Server.Version}}'
    docker image inspect --format '{{range .RootFS.Layers}}{{println .}}{{end}}{{.Id}}' cudabox-reproduced >"$1"
    "$cudabox" cache prune --all
}

(umask 022 && TZ=UTC layers first)
(umask 077 && export TZ=Pacific/Chatham DOCKER_HOST="$other_host" "${@?}" && layers second --locked)
diff first second
echo "$(($(wc -l <first) - 1)) layers and the image's id are equal"
rm -r "$PWD"
