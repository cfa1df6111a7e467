# shellcheck shell=sh
# Commands that create the Python environment. The `shell!` macro expands one function at a time.

# Runs adopt.py with the base image's Python, unless the base already has the environment.
adopt_base_python() {
    { [ -e @venv@/pyvenv.cfg ] || "$(command -v python3 || command -v python)" -B @script@; }
    rm @script@
}

install_standalone_python() {
    mkdir -p /opt/python
    tar -xf @files@/* --no-same-owner --strip-components=1 -C /opt/python
    /opt/python/bin/python3 -I -S -B @script@ /opt/python
    rm @script@
    /opt/python/bin/python3 -m venv @venv@
}

create_venv() {
    /usr/bin/python3 -m venv @venv@
}
