# shellcheck shell=sh
# Commands that set up a toolkit after it is installed. The `shell!` macro expands one function at a
# time.

link_host_compiler() {
    ln -sf /usr/bin/gcc-@gcc@ @home@/bin/gcc
    ln -sf /usr/bin/gcc-@gcc@ @home@/bin/cc
    ln -sf /usr/bin/g++-@gcc@ @home@/bin/g++
    ln -sf /usr/bin/g++-@gcc@ @home@/bin/c++
}

register_toolkit() {
    update-alternatives --install @link@ cuda @home@ @priority@
    update-alternatives --set cuda @selected@
    # The loader uses the first folder that has a library, and the default toolkit comes first.
    echo @home@/lib64 >> /etc/ld.so.conf.d/000-cuda.conf
    ldconfig
}

load_in_bashrc() {
    echo '. @script@' >> /etc/bash.bashrc
}

link_distro_samples() {
    ln -s /usr/share/doc/nvidia-cuda-toolkit/examples @folder@
}

unpack_samples() {
    mkdir -p @folder@
    tar -xf @files@/* --no-same-owner --strip-components=1 -C @folder@
}
