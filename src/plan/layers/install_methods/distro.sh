# shellcheck shell=sh
# Commands that give the distro's toolkit the usual layout. The `shell!` macro expands one function
# at a time.

# The headers and libraries stay in the system's folders, so the home holds only links.
create_home() {
    mkdir -p @home@/bin @home@/include @home@/lib64
}

link_compiler() {
    ln -s /usr/bin/nvcc /usr/bin/ptxas @home@/bin
    ln -s /usr/lib/cuda/nvvm @home@
    ln -s /usr/lib/@machine@-linux-gnu/stubs @home@/lib64
}
