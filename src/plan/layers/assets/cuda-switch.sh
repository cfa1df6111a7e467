# shellcheck shell=sh
# Only a function can change the shell that calls it. It is behind `eval` because sh cannot read its name.
if [ -n "${BASH_VERSION-}" ]; then
    eval 'cuda-switch() {
        [ $# -gt 0 ] || { command cuda-switch; return; }
        local exports
        exports=$(command cuda-switch --env "$1") && eval "$exports"
    }'
fi
