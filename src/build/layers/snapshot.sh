# shellcheck shell=sh
# Commands for snapshotter.rs and tree.rs, which read a container's files.

# Prints three NUL-terminated fields for each file: its metadata, its link target and its path.
# The expected mount points are listed without their contents. Ignored paths are left out, and so
# is whatever else the engine has mounted, such as the host's subscription in /run/secrets.
list_files() {
    set --; while read -r _ _ _ _ point _; do case $point in /|/dev|/dev/*|/proc|/proc/*|/sys|/sys/*|"@volume@") ;; *) set -- "$@" -o -path "$(printf %b "$point")" ;; esac; done < /proc/self/mountinfo
    find / -ignore_readdir_race -mindepth 1 \( @ignored@ "$@" \) -prune -o -printf '%y %m %U %G %s %T@ %C@ %n %i\0%l\0%P\0' \( @mounts@ \) -prune
}

# Archives the NUL-terminated paths on stdin. Status 1 means that a file changed meanwhile, such as
# a daemon's log or a folder whose mtime the storage driver had cached.
archive_files() {
    tar --create --blocking-factor=512 --format=posix --numeric-owner --xattrs --xattrs-include='*' --no-recursion --null --verbatim-files-from --files-from=- || [ $? = 1 ]
}
