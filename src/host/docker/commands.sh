# shellcheck shell=sh disable=SC1091 # The trust script exists only in a container.
# The commands that cudabox runs in sandboxes and build containers.

# Reports that the shell has started, and keeps the container alive until its stdin closes.
wait_for_stdin() {
    echo started; read -r _
}

# Runs the arguments with all of their output on stdout. Only the process id goes to stderr.
exec_and_report_pid() {
    echo $$ >&2; exec "$@" 2>&1
}

# Kills a command and its children. The runtime makes each command the leader of a process group.
kill_process_group() {
    kill -9 "-$1"
}

# Tests that a GPU is really there, because Podman and others accept requests that they do not
# honour. On WSL the device is /dev/dxg, and a Jetson may have only one of the last two.
has_gpu_device() {
    [ -e /dev/nvidiactl ] || [ -e /dev/dxg ] || [ -e /dev/nvgpu/igpu0 ] || [ -e /dev/nvhost-gpu ]
}

# Adds the mounted driver to the dynamic loader's cache.
refresh_loader_cache() {
    PATH=/sbin:/usr/sbin:$PATH; ldconfig
}

# Saves stdin as the trust script, which the next two functions read.
save_trust_script() {
    cat > @trust_script@
}

# Runs the arguments as a command of a build. Some engines pass on their own umask and variables.
run_build_command() {
    umask 022; unset @unset@; [ ! -f @trust_script@ ] || . @trust_script@; exec "$@" 2>&1
}

# Runs the arguments under skip_syncs.pl, which is in $0, unless the image has lost its Perl.
run_without_syncs() {
    [ ! -x /usr/bin/perl ] || exec /usr/bin/perl -e "$0" "$(uname -m)" "$@"; exec "$@"
}

# Starts bash, or else sh, with the umask and the certificates of a build step.
exec_build_shell() {
    umask 022; [ ! -f @trust_script@ ] || . @trust_script@; exec "$(command -v bash || echo sh)"
}

# Feeds stdin to a pipeline. `head` ends the input, because not every connection to Docker can be
# closed in one direction only.
feed_pipeline() {
    cd / && head -c @length@ | { @pipeline@; }
}
