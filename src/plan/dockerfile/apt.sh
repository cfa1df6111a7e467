# shellcheck shell=sh
# Commands that configure the image's apt. The `shell!` macro expands one function at a time.

install_certificates() {
    apt-get update
    @apt_install@ ca-certificates
    rm -rf /var/lib/apt/lists/*
}

add_nvidia_source() {
    echo "deb [signed-by=@keyring@,@fingerprint@] @url@/ /" \
        > /etc/apt/sources.list.d/cuda.list
    printf 'Package: *\nPin: release l=NVIDIA CUDA\nPin-Priority: 600\n' > /etc/apt/preferences.d/cuda
}

# apt tells an armoured key from a binary one by the file's extension.
rename_binary_key() {
    { grep -q 'BEGIN PGP' @keyring@.asc || mv @keyring@.asc @keyring@.gpg; }
}

add_recipe_source() {
    printf 'deb [signed-by=%s,@fingerprint@] %s\n' \
        @keyring@.* @source@ \
        > /etc/apt/sources.list.d/@name@.list
}

add_installer_source() {
    dpkg-deb --extract @installer@ @folder@
    printf 'deb [trusted=yes] file:%s /\n' @folder@/var/*-repo-* > @list@
}

pin_library() {
    printf 'Package: @names@\nPin: version @versions@\nPin-Priority: 990\n' > /etc/apt/preferences.d/@layer@
}

install_git_if_missing() {
    { command -v git || { apt-get update && @apt_install@ git; }; }
    rm -rf /var/lib/apt/lists/*
}
