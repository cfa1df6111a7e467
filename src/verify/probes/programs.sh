#!/bin/sh
# Reads a list of paths from the file $1. For each path, prints the shared libraries that are
# missing, and whether the file contains GPU code.

while IFS= read -r file; do
  [ -f "$file" ] || continue
  echo "program: $file"
  grep -qaF nv_fatbin "$file" && echo "kernels: $file"
  ldd "$file" 2>&1 | while read -r name rest; do
    case "$name $rest" in
    libcuda.so.* | libnvidia-* | libnvcuvid.so.* | libnvoptix.so.*) ;; # The host's driver provides these.
    *'=> not found')
      # A plugin may rely on a library that the main program loads from a private directory.
      case ${file##*/} in *.so*) [ -n "$(find / -xdev -name "$name" -print -quit 2>/dev/null)" ] && continue ;; esac
      echo "lacks: ${file##*/} needs $name"
      ;;
    *version*'not found'*)
      version=${rest#*\`}
      echo "lacks: ${file##*/} needs ${version%%\'*}"
      ;;
    esac
  done
done <"$1"
true
