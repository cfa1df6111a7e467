#!/usr/bin/env bash
# Usage: engines.sh [--recipe FILE] [--cache FOLDER] BINARY [ENGINE]...
# Takes one lock through build, verify, run, publish and export on each engine, and fails unless all
# of that works and gives one digest. The defaults are the quickstart recipe and all seven engines.
# `--cache` keeps the downloads for the next run. Every engine builds all layers itself.
#
# It needs root on Debian 12 with its docker.io, micromamba, and what `.ci/install` installs.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
recipe=$here/../recipes/quickstart.yaml
cache=
while [[ ${1:-} == --* ]]; do
    case $1 in
    --recipe) recipe=$(realpath "$2") ;;
    --cache) cache=$(realpath -m "$2") ;;
    *) set -- && break ;;
    esac
    shift 2
done
binary=${1:?usage: engines.sh [--recipe FILE] [--cache FOLDER] BINARY [ENGINE]...}
shift
[ $# -gt 0 ] || set -- docker20 docker28 docker-rootless podman4 podman4-rootless podman5 podman5-rootless

programs=$here/../target/tools/engines
"$here/engines/install.sh" "$programs" "$@"
programs=$(realpath "$programs")

work=$(mktemp -d)
chmod 755 "$work"
trap 'jobs -p | xargs -r kill -9; echo "The logs are in $work" >&2' EXIT
cp "$binary" "$work/cudabox"
export CUDABOX_CACHE=${cache:-$work/cache}
unset DOCKER_HOST DOCKER_CONTEXT DOCKER_CONFIG CONTAINER_HOST
mkdir "$work/project"
cp "$recipe" "$work/project/cudabox.yaml"
cd "$work/project"
"$work/cudabox" lock

port=$(python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')
echo "{version: 0.1, http: {addr: '127.0.0.1:$port'}, storage: {filesystem: {rootdirectory: $work/registry}}}" >"$work/registry.yml"
docker-registry serve "$work/registry.yml" &>"$work/registry.log" &

fail() {
    echo "$engine: $1" >&2
    exit 1
}

# Usage: json EXPRESSION, in which `it` is the JSON on stdin.
json() { python3 -c "import json, sys; it = json.load(sys.stdin); print($1)"; }

api() { curl -sf --unix-socket "$socket" "http://engine/$1"; }

# Runs cudabox as the engine's user. It must find the engine itself, so this machine's is hidden.
cudabox() {
    # shellcheck disable=SC2016 # The inner shell expands it.
    HOME=$folder/home XDG_RUNTIME_DIR=$folder/run unshare --mount \
        sh -ec '[ ! -e /var/run/docker.sock ] || mount --bind /dev/null /var/run/docker.sock; exec "$@"' sh \
        setpriv --reuid "$user_id" --regid "$user_id" --clear-groups "$work/cudabox" "$@" \
        </dev/null 2>>"$work/$engine-cudabox.log"
}

try_engine() {
    local built status=0 published exported

    # Without its records, the cache has the downloads but knows of no layers.
    rm -rf "$CUDABOX_CACHE"/store-v1/{records,images} written
    chown -R "$user_id:$user_id" "$CUDABOX_CACHE" .
    built=$(cudabox build --locked --no-verify --json) || fail "build failed"
    [ "$(json 'any(cost["cached"] for cost in it["costs"])' <<<"$built")" = False ] || fail "a layer came from the cache"

    cudabox verify --locked >/dev/null || fail "verify failed"

    cudabox run -- sh -c 'touch written; exit 7' || status=$?
    [ $status = 7 ] || fail "run exited with $status, and not 7"
    [ "$(stat -c %u written)" = "$user_id" ] || fail "run left a file that is not the user's"

    published=$(cudabox publish --locked --allow-untested --to "127.0.0.1:$port/$engine" --json |
        json 'it["images"][0]["digest"]') || fail "publish failed"
    cudabox export oci --locked --out layout >/dev/null || fail "export failed"
    exported=$(json 'it["manifests"][0]["digest"]' <layout/index.json)
    rm -r layout
    [ "$published" = "$exported" ] || fail "it published $published, but exported $exported"
    [ "$(api 'containers/json?all=true')" = '[]' ] || fail "a container was left"

    printf '%-17s %-15s %4s s  %10s  %s\n' "$engine" "$(api version | json 'it["Version"]')" \
        "$(json 'round(sum(cost["seconds"] for cost in it["costs"]))' <<<"$built")" \
        "$(sed -nE 's/^ *Built .* \((.*)\) in .*/\1/p' "$work/$engine-cudabox.log" | head -1)" "$published"
    echo "$published" >>"$work/digests"
}

printf '%-17s %-15s %6s  %10s  %s\n' engine version build size digest
for engine in "$@"; do
    folder=$work/$engine
    socket=$folder/run/docker.sock
    [[ $engine != podman* ]] || socket=$folder/run/podman/podman.sock
    user_id=0
    [[ $engine != *-rootless ]] || user_id=4321
    mkdir "$folder"
    "$here/engines/serve.sh" "$engine" "$folder" "$programs" &>"$work/$engine.log" &
    server=$!
    until api version >/dev/null; do
        kill -0 $server || fail "the engine did not start"
        sleep 0.2
    done
    try_engine
    kill -9 $server
    wait $server 2>/dev/null || true
    # The engine's processes and mounts take a moment to go.
    sleep 1
    rm -rf "$folder"
done

if [ "$(sort -u "$work/digests" | wc -l)" != 1 ]; then
    echo "The digests differ" >&2
    exit 1
fi
echo "$# engines gave one digest"
trap - EXIT
jobs -p | xargs -r kill
rm -rf "$work"
