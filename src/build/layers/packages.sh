# shellcheck shell=sh
# Commands for installing debs and wheels.

# Reads NUL-terminated pairs of a size and a path, and hashes each file that has that size.
hash_files_of_size() {
    # shellcheck disable=SC2016 # The inner shell expands the arguments.
    xargs -0 -r -n 2 -P "$(nproc)" sh -c '[ "$(stat -Lc %s "$1" 2>&1)" != "$0" ] || sha256sum "$1"'
}

# Either file may be absent.
print_dpkg_overrides() {
    cat var/lib/dpkg/diversions var/lib/dpkg/statoverride || true
}

restore_access() {
    chown @owner@:@group@ @folder@ && chmod @mode@ @folder@
}

# Python's output depends on what the same process compiled before, so the batches have a fixed
# size whatever the number of cores.
compile_sent_modules() {
    mkdir @folder@/bytecode && xargs -0 -r -n 128 -P "$(nproc)" -a @folder@/modules @python_dir@/bin/python3 -B -S -W ignore @folder@/compile.py @folder@/sources @folder@/bytecode
}

archive_bytecode() {
    tar --create --blocking-factor=512 --sort=name --directory=@folder@/bytecode .
}
