# shellcheck shell=sh
# Commands that run NVIDIA's installer. The `shell!` macro expands one function at a time.

# --override skips the installer's check of the default gcc, which nvcc will not use.
run_installer() {
    sh @files@/* --silent --toolkit --toolkitpath=@home@ --no-man-page --override
    rm -f /usr/local/cuda /var/log/cuda-installer.log
}
