# shellcheck shell=sh
# Commands that install and remove the stand-in for .git (see git_version.rs). The `shell!` macro
# expands one function at a time.

# The repository gets the archive's owner, which is the owner that the copy step gave its files.
unpack_repository() {
    rm -rf @git@
    tar -C @folder@ -xmf @archive@
    chown -R --reference=@archive@ @git@
    rm @archive@
}

remove_repository() {
    rm -rf @git@
}
