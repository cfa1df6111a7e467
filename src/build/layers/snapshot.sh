# shellcheck shell=sh
# Commands for snapshotter.rs and tree.rs, which read a container's files.

# Prints three NUL-terminated fields for each file: its metadata, its link target and its path.
# Ignored paths are left out, and mount points are listed without their contents.
list_files() {
    find / -ignore_readdir_race -mindepth 1 \( @ignored@ \) -prune -o -printf '%y %m %U %G %s %T@ %C@ %n %i\0%l\0%P\0' \( @mounts@ \) -prune
}

# Archives the NUL-terminated paths on stdin. Status 1 means that a file changed meanwhile, such as
# a daemon's log or a folder whose mtime the storage driver had cached.
archive_files() {
    tar --create --blocking-factor=512 --format=posix --numeric-owner --xattrs --xattrs-include='*' --no-recursion --null --verbatim-files-from --files-from=- || [ $? = 1 ]
}
