# shellcheck shell=sh
# Commands that configure apt and dpkg. The `shell!` macro expands one function at a time.

# Debian keeps CUDA in its non-free component.
enable_non_free() {
    find /etc/apt \( -name sources.list -o -name debian.sources \) -exec sed -i 's/ main$/ main contrib non-free/' {} +
}

register_dpkg_hook() {
    printf '%s-invoke=@script@ %s\n' \
        pre before post after > /etc/dpkg/dpkg.cfg.d/cudabox-secrets
}

# An empty package satisfies the toolkit's dependency on the driver, which the host provides.
install_driver_placeholder() {
    dpkg-deb --build /tmp/host-driver
    dpkg --install /tmp/host-driver.deb
    rm -r /tmp/host-driver*
}

# apt refuses a repository that is listed twice with different keys.
remove_base_cuda_sources() {
    rm -f /etc/apt/sources.list.d/cuda*.list
}
