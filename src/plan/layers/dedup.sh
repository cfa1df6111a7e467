# shellcheck shell=sh
# The command that deduplicates CUDA libraries. The `shell!` macro expands one function at a time.

# Replaces each library of a wheel with a symlink, if one of the folders has an identical file.
link_duplicates() {
    # shellcheck disable=SC2043 # The placeholder expands to several folders.
    for file in @venv@/lib/python*/site-packages/nvidia/*/lib/*.so*; do \
          for folder in @folders@; do \
            twin="$folder/${file##*/}"; \
            if [ ! -h "$file" ] && [ "$(readlink -f "$twin")" != "$file" ] && cmp -s "$twin" "$file"; then \
              ln -sf "$twin" "$file"; \
            fi; \
          done; \
        done
}
