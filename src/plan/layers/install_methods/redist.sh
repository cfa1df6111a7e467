# shellcheck shell=sh
# Commands that assemble a toolkit from redistributable archives. The `shell!` macro expands one
# function at a time.

# The pattern matches every archive except those of Nsight.
unpack_components() {
    mkdir -p @home@/bin
    for archive in @files@/[cl]*; do tar -xf "$archive" --no-same-owner --strip-components=1 -C @home@ || exit; done
}

# Each Nsight tool keeps its own folder, and its program is linked into bin.
unpack_nsight() {
    for archive in @files@/nsight*; do tar -xf "$archive" --no-same-owner -C @home@ || exit; done
    find @home@/nsight* ! -path '*/target/*' \( -name ncu -o -path '*/bin/nsys' \) -exec ln -sf {} @home@/bin \;
}

link_lib64() {
    ln -s lib @home@/lib64
}

remove_development_files() {
    rm -rf @home@/include @home@/lib/stubs @home@/lib/*.a
}
