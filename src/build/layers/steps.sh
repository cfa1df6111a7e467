# shellcheck shell=sh
# Commands for steps.rs that do what Docker's COPY does. Its `metadata` placeholder holds the flags
# that make tar keep all of a file's metadata.

extract_archive() {
    mkdir @source@
    tar -C @source@ @metadata@ -xf @source@.tar
}

set_destination() {
    to=@path@
}

create_folder() {
    owner=; mkdir -p "@folder@"
}

# tar sets the files' owner, because chown would clear capabilities and setuid bits. The owner also
# gets the parent folders that have to be created.
create_owned_folder() {
    chown @owner@ @source@
    owner=$(stat -c '--owner=:%u --group=:%g' @source@)
    make() { [ -e "$1" ] || { make "$(dirname "$1")" && mkdir "$1" && chown @owner@ "$1"; }; }
    make "@folder@"
}

copy_folder() {
    # shellcheck disable=SC2086 # $owner is two flags or none.
    tar -C @source@ @metadata@ $owner -c . | (cd "$to" && tar -x @metadata@ --keep-directory-symlink --no-overwrite-dir)
}

copy_file() {
    from=@source@
    # shellcheck disable=SC2086 # $owner is two flags or none.
    [ -z "$owner" ] || { from=@source@.owned && mkdir $from && tar -C @source@ @metadata@ $owner -c . | tar -C $from -x @metadata@; }
    cp --remove-destination --archive --no-preserve=context $from/@name@ "$to"
}
