#!/bin/bash
# cudabox's checks for a node without Docker. This script runs in the image, and the probes' sources
# are in its directory.
folder=${0%/*}
cd / || exit
export TMPDIR=$folder CUPY_CACHE_DIR=$folder
log=$folder/log

gpus=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU')
# A device node counts as a GPU even if nvidia-smi is broken, so that the probes report the fault.
[ "$gpus" -gt 0 ] || ! compgen -G '/dev/nvidia[0-9]*' >/dev/null || gpus=1

# Usage: report STATUS NAME DETAIL
report() {
  printf '%11s %-14s %s\n' "$1" "$2" "$3" | tee -a "$folder/report"
}

# Usage: failed NAME. Reports a failure, with the reason from the log.
failed() {
  report failed "$1" "$(sed -n 's/^error: //p' "$log" | tail -n 1 | grep . || tail -n 1 "$log")"
  grep -v '^loaded: ' "$log" | tail -n 20 >&2
}

# Usage: probe NAME SECONDS COMMAND... The command must succeed and also print a `result:` line.
probe() {
  local name=$1 result
  shift
  if ! timeout --verbose --kill-after=10 "$@" >"$log" 2>&1 || ! result=$(sed -n 's/^result: //p' "$log" | grep .); then
    failed "$name"
  elif [ "$gpus" -gt 0 ]; then
    report passed "$name" "$result"
  else
    report not-tested "$name" "no GPU; $result"
  fi
}

# Prints nvcc flags for each GPU: a cubin of the nearest architecture that nvcc supports, and its
# PTX in case the GPU is newer.
architectures() {
  case "${NVCC_PREPEND_FLAGS-} ${NVCC_APPEND_FLAGS-}" in *-arch* | *-gencode* | *-generate-code*) return ;; esac
  nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | grep -x '[0-9]\+' | while read -r card; do
    nvcc --list-gpu-arch | sed -n 's/^compute_\([0-9]*\)$/\1/p' | sort -rn | while read -r sm; do
      [ "$sm" -le "$card" ] && printf -- '-gencode=arch=compute_%s,code=%s\n' "$sm" "sm_$sm" "$sm" "compute_$sm" && break
    done
  done | sort -u
}

# Usage: toolkit SUFFIX HAS_NVCC PROBE... Checks the toolkit at CUDA_HOME.
toolkit() {
  local suffix=$1 has_nvcc=$2 why='' major name stem library code
  shift 2
  major=$(readlink -f "$CUDA_HOME" | sed 's/.*-\([0-9]*\)\..*/\1/')
  mapfile -t code < <([ "$has_nvcc" = false ] || architectures)
  if [ "$has_nvcc" = false ]; then
    why='the image has no nvcc to compile the probe'
  elif timeout --verbose 300 nvcc "$folder/probe.cu" -o "$folder/probe" -ldl "${code[@]}" >"$log" 2>&1; then
    report passed "nvcc$suffix" 'compiled a kernel'
  else
    failed "nvcc$suffix"
    why='nvcc could not compile the probe'
  fi
  [ "$gpus" -gt 0 ] || why='no GPU'
  for name; do
    case $name in hello) stem=cudart.so.$major ;; cublas) stem=cublas.so.$major ;; *) stem=$name.so. ;; esac
    library=$(/sbin/ldconfig -p | grep -o "lib${stem}[0-9.]*" | sort | head -n 1)
    if [ -z "$library" ] && [ "$name" != device-query ]; then
      report failed "$name$suffix" "the recipe asks for lib${stem%%.*}, but the image lacks it"
    elif [ -n "$why" ]; then
      report not-tested "$name$suffix" "$why"
    else
      probe "$name$suffix" 300 "$folder/probe" "$name" ${library:+"$library"}
    fi
  done
}

# Usage: further_toolkits HAS_NVCC PROBE... Checks each toolkit other than the default one.
further_toolkits() {
  for home in $(update-alternatives --list cuda); do
    [ "$home" = "$(readlink -f "$CUDA_HOME")" ] || (eval "$(cuda-switch --env "${home##*-}")" && toolkit "-${home##*-}" "$@")
  done
}

# Usage: framework NAME
framework() {
  if [ "$gpus" -gt 0 ]; then
    probe "$1" 900 python3 "$folder/frameworks.py" "$1" gpu
  elif [ "$1" = pycuda ]; then
    report not-tested "$1" 'no GPU'
  else
    probe "$1" 900 python3 "$folder/frameworks.py" "$1" cpu
  fi
}

# Usage: own NAME GPUS SECONDS SCRIPT. Runs one of the recipe's `checks`.
own() {
  if [ "$gpus" -lt "$2" ]; then
    report not-tested "$1" "the job has $gpus of the $2 GPUs that it needs"
  elif timeout --verbose --kill-after=10 "$3" sh -ec "$4" >"$log" 2>&1; then
    report passed "$1" "$(tail -n 1 "$log" | grep . || echo 'exit status 0')"
  else
    echo "exit status $?" >>"$log"
    failed "$1"
  fi
}

# Usage: conclude REQUIRE_GPU. Prints the summary, and sets the exit status.
conclude() {
  local all passed failed
  all=$(wc -l <"$folder/report") passed=$(grep -c '^ *passed ' "$folder/report") failed=$(grep -c '^ *failed ' "$folder/report")
  if [ "$passed" = "$all" ]; then
    echo "verified: $passed checks passed"
  else
    echo "not verified: $passed passed, $failed failed and $((all - passed - failed)) not tested"
  fi
  [ "$failed" = 0 ] && { [ "$gpus" -gt 0 ] || [ "$1" = false ]; }
}
