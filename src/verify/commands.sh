# shellcheck shell=sh
# Short commands that the checks run in the sandbox. See `model/shell.rs` for how they are expanded.

# Runs the script $2 in a new shell that has the library $1 preloaded.
preload_library() {
    LD_PRELOAD=$1 exec /bin/sh -c "$2"
}

# Prints the shell's own shared libraries as `loaded:` lines, as a probe does.
print_loaded_libraries() {
    while read -r line; do case $line in */*.so*) echo "loaded: /${line#*/}"; esac; done </proc/self/maps
}

has_trtexec() {
    test -x "$(command -v trtexec)"
}

# Runs the probe $1 under compute-sanitizer, first with a correct kernel and then with a faulty one.
run_sanitizer() {
    compute-sanitizer "$1" hello && compute-sanitizer "$1" fault
}

# Counts the C files in cuda-gdb's source archive. $1 is a writable directory.
count_debugger_sources() {

            for archive in /usr/local/cuda/extras/cuda-gdb-*.src.tar.gz; do tar -tzf "$archive" >"$1/sources" || exit; done
            count=$(grep -c 'gdb/.*\.c$' "$1/sources") || { echo "error: $archive holds none of gdb's sources"; exit 1; }
            echo "result: $archive holds $count C files"
}

# Compiles NVIDIA's deviceQuery sample with the nvcc at $1, into the file $2.
compile_device_query() {

            named() { find -L /usr/local/cuda/samples/ -name "$1" | head -n 1; }
            source=$(named deviceQuery.cpp) helper=$(named helper_cuda.h)
            [ -n "$source" ] || { echo "error: /usr/local/cuda/samples has no deviceQuery.cpp"; exit 1; }
            "$1" -I "${helper%/*}" "$source" -o "$2"
}

# Runs one script with bash if the image has it, and otherwise the other with the current shell.
prefer_bash() {
    if command -v bash > /dev/null; then exec bash -ec @bash_script@; fi
    @sh_script@
}
