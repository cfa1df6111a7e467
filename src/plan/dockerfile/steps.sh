# shellcheck shell=sh
# Commands for the recipe's steps and extensions. The `shell!` macro expands one function at a time.

create_user_if_missing() {
    { id @user@ > /dev/null 2>&1 || useradd --create-home --no-log-init --user-group --shell /bin/bash @user@; }
}

chown_if_empty() {
    find @folder@ -maxdepth 0 -empty -exec chown @owner@ {} +
}

download_into_new_folder() {
    mkdir @folder@ && @download@
}

# These assignments prefix the command that compiles an extension.
prefer_build_tools() {
    PYTHONPATH="@tools@${PYTHONPATH:+:$PYTHONPATH}" PATH="@tools@/bin:$PATH"
}

install_wheel_with_extras() {
    # shellcheck disable=SC2116 # echo expands the wheel's glob before the extras are appended.
    pip install --no-cache-dir "$(echo @wheel@)[@extras@]"
}
