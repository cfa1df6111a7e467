# shellcheck shell=sh
# Commands for extensions.rs and backend.rs, which build Python packages from source.

extract_zip() {
    python -m zipfile -e @archive@ /tmp/zip && mv /tmp/zip/* @source@
}

extract_tar() {
    mkdir @source@ && tar -xf @archive@ --no-same-owner --strip-components=1 -C @source@
}

# Installs the locked build requirements into a folder of their own.
install_tools() {
    pip install --quiet --no-index --no-deps --target @tools@ @mount@/tools/*
}

# Prints the compiled wheel's file name on one line, and then its bytes.
print_wheel() {
    cd @folder@ && set -- *.whl && echo "$1" && cat "$1"
}

# Runs backend.py, whose text is in $HOOKS, in the source folder.
run_backend_hooks() {
    printf %s "$HOOKS" > /tmp/hooks.py
    # shellcheck disable=SC2164 # The commands are joined with &&.
    cd @source@
    PYTHONPATH=@tools@ PATH="@tools@/bin:$PATH" python /tmp/hooks.py
}
