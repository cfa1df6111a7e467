# shellcheck shell=bash
# The commands of an exported Slurm script. See `model/shell.rs` for how they are expanded.

# Falls back to a file of the same name in the directory from which the job was submitted.
use_image_in_submit_dir() {
    [ -e "$image" ] || [ ! -e @name@ ] || image=$PWD/@name@
}

# Lets the user replace the image with a variable, and the job's work with arguments.
apply_overrides() {
    image=${CUDABOX_IMAGE:-$image}
    [ $# = 0 ] || exec apptainer exec --nv "$image" "$@"
}

run_command() {
    exec apptainer exec --nv "$image" @command@
}

run_checks() {
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT

    @write_files@apptainer exec --nv --bind "$folder" "$image" bash "$folder/checks.sh"
}

write_file() {
    cat >"$folder/@name@" <<'@delimiter@'
@text@
@delimiter@
}
