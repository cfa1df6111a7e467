# shellcheck shell=sh
# Commands that end a layer whose packages come from the cache. The `shell!` macro expands one
# function at a time.

# Removes logs, caches and ids, which differ between builds and which no program needs. `rm` runs
# twice because of fuse-overlayfs: if a script has replaced a lower layer's file, removing the new
# file brings back the old one.
clean_up() {
    truncate --no-create --size=0 /etc/machine-id
    for _ in 1 2; do rm -rf /var/log/*.log /var/log/apt/* /var/lib/dpkg/*-old /var/cache/debconf/*-old /var/cache/apt/*.bin \
        /var/cache/ldconfig/aux-cache /var/cache/fontconfig/* /var/cache/man/* \
        /usr/local/share/fonts/.uuid /usr/share/fonts/.uuid /usr/share/fonts/*/.uuid /usr/share/fonts/*/*/.uuid || exit; done
}

# Python's output depends on what the same process compiled before, so the batches have a fixed
# size whatever the number of cores. Status 123 means that some modules did not compile.
compile_modules() {
    { xargs -0 -r -n 128 -P "$(nproc)" -a @modules@ @python_dir@/bin/python3 -B -S -W ignore -m compileall -qq -f --invalidation-mode timestamp || [ $? = 123 ]; }
}
