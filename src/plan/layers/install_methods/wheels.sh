# shellcheck shell=sh
# Commands that assemble a toolkit from wheels. The `shell!` macro expands one function at a time.

# Each wheel unpacks into its own folder. Hard links merge those into one toolkit.
merge_wheels() {
    mkdir -p @home@
    for folder in @unpacked@/nvidia/*/; do cp -alf "$folder". @home@ || exit; done
    ln -s lib @home@/lib64
}
