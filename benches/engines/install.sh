#!/usr/bin/env bash
# Usage: install.sh FOLDER ENGINE...
# Unpacks into FOLDER the programs that serve.sh needs and that Debian 12 does not have. It changes
# nothing outside FOLDER. Docker 20.10 and Podman 4 are Debian 12's own; see `.ci/install`.
set -euo pipefail
mkdir -p "$1"
programs=$(realpath "$1")
shift

# Usage: unpack_from_sid NAME PACKAGE...
unpack_from_sid() {
    local target=$programs/$1 work mirror
    shift
    [ ! -d "$target" ] || return 0
    work=$(mktemp -d -p "$programs")
    mkdir -p "$work"/{lists/partial,none}
    # shellcheck disable=SC2016 # apt expands it.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sort -u | sed -n 1p)
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" >"$work/sources.list"
    local apt=(apt-get -qq -oAPT::Sandbox::User=root -oDir::Cache="$work" -oDir::State::Lists="$work/lists"
        -oDir::Etc::SourceList="$work/sources.list" -oDir::Etc::SourceParts="$work/none")
    "${apt[@]}" update
    (cd "$work" && "${apt[@]}" download "${@/%//sid}" && for deb in *.deb; do dpkg -x "$deb" root; done)
    mv "$work/root" "$target"
    rm -r "$work"
}

install_podman5() {
    [ -x "$programs/podman5/bin/podman" ] ||
        micromamba create --yes --quiet --prefix "$programs/podman5" --channel conda-forge podman=5
    unpack_from_sid netavark netavark
}

for engine in "$@"; do
    case $engine in
    docker20 | podman4 | podman4-rootless) ;;
    docker28 | docker-rootless) unpack_from_sid docker28 docker.io containerd rootlesskit ;;
    podman5 | podman5-rootless) install_podman5 ;;
    *)
        echo "there is no engine named $engine" >&2
        exit 2
        ;;
    esac
done
