#!/usr/bin/env bash
# Usage: serve.sh ENGINE FOLDER [PROGRAMS]
# Runs an empty container engine until this process is killed. It needs root.
#
# The engine keeps its data in FOLDER, and has its own network, mounts and processes, so it does not
# touch this machine's Docker. PROGRAMS is the folder that install.sh filled. Docker listens on
# FOLDER/run/docker.sock, and Podman on FOLDER/run/podman/podman.sock, which is where a rootless
# engine listens if XDG_RUNTIME_DIR is FOLDER/run. A rootless engine runs as user 4321.
set -euo pipefail
engine=$1
folder=$2
user_id=4321

if [ $$ != 1 ]; then
    exec unshare --mount --net --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi

ip link set lo up
for private in /run /dev/shm /var/lib; do
    mount -t tmpfs -o mode=1777 tmpfs "$private"
done
# The rootless user may not be able to reach the folders above PROGRAMS.
programs=/run/programs
mkdir "$programs"
[ $# -lt 3 ] || mount --bind "$3" "$programs"

export HOME=$folder/home XDG_RUNTIME_DIR=$folder/run PATH=/usr/sbin:/usr/bin:/sbin:/bin
unset DOCKER_HOST CONTAINER_HOST XDG_CONFIG_HOME XDG_DATA_HOME
mkdir -p "$HOME/.config/containers" "$XDG_RUNTIME_DIR/podman"
cd "$folder"

# Adds the user to this namespace's copy of /etc, and makes `as_user` switch to that user.
as_user=()
become_rootless() {
    mkdir /run/etc
    cp -a /etc/. /run/etc
    mount --bind /run/etc /etc
    echo "engine:x:$user_id:$user_id::$HOME:/bin/sh" >>/etc/passwd
    echo "engine:x:$user_id:" >>/etc/group
    echo engine:3000000:65536 | tee /etc/subuid >/etc/subgid
    # A rootless network needs the tun device. udev opens it to all users, but there may be no udev.
    mount -t tmpfs tmpfs /dev/net
    mknod -m 666 /dev/net/tun c 10 200
    chown -R $user_id:$user_id "$folder"
    as_user=(setpriv --reuid "$user_id" --regid "$user_id" --clear-groups env USER=engine)
}

dockerd=(dockerd --host "unix://$XDG_RUNTIME_DIR/docker.sock" --config-file "$folder/daemon.json"
    --data-root "$folder/data" --exec-root /run/exec --pidfile /run/docker.pid --bridge=none --iptables=false)

serve_podman() {
    echo '{"default": [{"type": "insecureAcceptAnything"}]}' >"$HOME/.config/containers/policy.json"
    # Red Hat's systems mount the host's subscription into every container in this way.
    mkdir subscription
    echo "for this host only" >subscription/entitlement
    echo "$folder/subscription:/run/secrets" >mounts.conf
    # There is no systemd here, and no network but this namespace's own. Podman 4.3 ignores `netns`.
    cat >containers.conf <<CONF
[containers]
netns = "host"
default_sysctls = []
default_ulimits = []
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
helper_binaries_dir = ["$programs/netavark/usr/lib/podman", "/usr/lib/podman", "/usr/libexec/podman"]
CONF
    CONTAINERS_CONF=$folder/containers.conf "${as_user[@]}" podman --root "$folder/data" --runroot /run/podman-run \
        --tmpdir /run/podman-tmp --storage-driver overlay --default-mounts-file "$folder/mounts.conf" \
        system service --time=0 "unix://$XDG_RUNTIME_DIR/podman/podman.sock"
}

case $engine in
docker28 | docker-rootless) PATH=$programs/docker28/usr/sbin:$programs/docker28/usr/bin:$PATH ;;
podman5*) PATH=$programs/podman5/bin:$PATH ;;
esac
case $engine in
*-rootless) become_rootless ;;
esac

# This shell stays process 1, because it reaps the processes that an engine abandons.
case $engine in
docker20)
    echo '{}' >daemon.json
    "${dockerd[@]}"
    ;;
docker28)
    echo '{"features": {"containerd-snapshotter": true}}' >daemon.json
    "${dockerd[@]}"
    ;;
docker-rootless)
    echo '{}' >daemon.json
    # Docker needs rootlesskit's API to start, but with the host's network that API makes Docker's
    # `/version` panic.
    (
        until curl -sf --unix-socket "$XDG_RUNTIME_DIR/docker.sock" http://engine/_ping; do sleep 0.1; done
        rm rootlesskit/api.sock
    ) &
    "${as_user[@]}" rootlesskit --state-dir "$folder/rootlesskit" --net=host --copy-up=/etc --copy-up=/run --propagation=rslave \
        sh -c 'rm -f /run/docker /run/containerd && exec "$@"' sh "${dockerd[@]}" --rootless
    ;;
podman[45] | podman[45]-rootless) serve_podman ;;
*)
    echo "there is no engine named $engine" >&2
    exit 2
    ;;
esac
exit
