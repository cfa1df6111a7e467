# shellcheck shell=sh
# Commands that end a layer whose packages come from the cache. The `shell!` macro expands one
# function at a time.

# Removes logs, caches and ids, which differ between builds and which no program needs.
clean_up() {
    truncate --no-create --size=0 /etc/machine-id
    rm -rf /var/log/*.log /var/log/apt/* /var/lib/dpkg/*-old /var/cache/debconf/*-old /var/cache/apt/*.bin \
        /var/cache/ldconfig/aux-cache /var/cache/fontconfig/* /var/cache/man/* \
        /usr/local/share/fonts/.uuid /usr/share/fonts/.uuid /usr/share/fonts/*/.uuid /usr/share/fonts/*/*/.uuid
}
