# shellcheck shell=sh
# Commands for bootstrap.rs.

# Installs the base's packages over their own extracted files, the most essential ones first.
install_base() {
    export DEBIAN_FRONTEND=noninteractive
    # shellcheck disable=SC2164 # The commands are joined with &&.
    cd /mnt/debs
    mkdir -p /etc/dpkg/dpkg.cfg.d /var/lib/dpkg
    touch /var/lib/dpkg/status
    echo force-unsafe-io > /etc/dpkg/dpkg.cfg.d/container
    printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d
    chmod +x /usr/sbin/policy-rc.d
    ln -s mawk /usr/bin/awk
    dpkg --install --force-depends base-passwd.deb
    dpkg --install --force-depends base-files.deb dpkg.deb libc6.deb perl-base.deb
    rm /usr/bin/awk
    dpkg --install --force-depends mawk.deb debconf.deb
    dpkg --unpack --force-depends ./*.deb
    dpkg --configure --pending
    # dash leaves these only under fuse-overlayfs, where a replaced and then removed file returns.
    rm -f /usr/bin/sh.distrib /usr/share/man/man1/sh.distrib.1.gz
}
