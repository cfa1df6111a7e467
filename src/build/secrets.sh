# shellcheck shell=sh
# Commands for secrets.rs. They run in the container's root folder.

# Writes stdin to shared memory, which no layer includes, and links to it from /run/secrets.
mount_secret() {
    mkdir -p dev/shm/secrets run/secrets && cat > dev/shm/secrets/@name@ && ln -sf /dev/shm/secrets/@name@ run/secrets
}

# Removes the links, and /run/secrets itself if that leaves it empty and the engine has not mounted it.
unmount_secrets() {
    [ ! -d run/secrets ] || { find run/secrets -mindepth 1 \( -lname '/dev/shm/secrets/*' -o -type d -empty \) -delete && { rmdir run/secrets || true; }; }
}
