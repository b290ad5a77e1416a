#!/usr/bin/env bash
# Runs every check that needs a GPU, for both builds of the kernels. See docs/testing.md.
set -euo pipefail

usage() {
    cat <<'TEXT'
Usage: scripts/prove-safe.sh [OPTION]...
  --binary PATH   a built rowfuse program (default: build one with cargo)
  --arch ARCH     only sm_80 or sm_90 (default: both; an sm_8x GPU needs sm_80)
  --only PART     only "checks" or "sanitizer" (default: both)
  --random N      the number of random cases (default: 10000)
  --logs FOLDER   where each step's output goes (default: a new temporary folder)
Exits with 0 if every step passes, 1 if one fails or is skipped, and 2 if it cannot start.
TEXT
}

refuse() {
    echo "error: $1" >&2
    exit 2
}

binary="" logs="" only="" random=10000
architectures=(sm_90 sm_80)
while (($#)); do
    case $1 in
    -h | --help) usage && exit ;;
    --binary | --arch | --only | --random | --logs) (($# > 1)) || refuse "$1 needs a value" ;;
    *) refuse "unknown option $1; see --help" ;;
    esac
    case $1 in
    --binary) binary=$2 ;;
    --arch) architectures=("$2") ;;
    --only) only=$2 ;;
    --random) random=$2 ;;
    --logs) logs=$2 ;;
    esac
    shift 2
done
[[ $only =~ ^(checks|sanitizer|)$ ]] || refuse "--only takes checks or sanitizer"
[[ $random =~ ^[1-9][0-9]*$ ]] || refuse "--random takes a positive number"

sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer || true)
[[ $only == checks || -n $sanitizer ]] ||
    refuse "compute-sanitizer is not on the PATH; it comes with the CUDA toolkit, and --only checks does without"

if [[ -z $binary ]]; then
    binary=$(cd "$(dirname "$0")/.." && ROWFUSE_PTX=all cargo build -p host --bin rowfuse --message-format json-render-diagnostics |
        sed -n 's/.*"executable":"\([^"]*\)".*/\1/p') || refuse "the build failed"
fi
[[ -f $binary && -x $binary ]] || refuse "$binary is not a program"
binary=$(realpath "$binary")
for architecture in "${architectures[@]}"; do
    "$binary" check --device cuda --arch "$architecture" --size small --list >/dev/null || exit 2
done
logs=${logs:-$(mktemp -d)}
mkdir -p "$logs" || exit 2

# start NAME COMMAND...: runs a step in the background, into its own log.
names=() processes=() failures=0
start() {
    "${@:2}" >"$logs/$1.log" 2>&1 &
    names+=("$1") processes+=($!)
}
trap 'kill "${processes[@]}" 2>/dev/null; exit 130' INT TERM

# Waits for the steps that are running, and reports each.
finish() {
    for index in "${!names[@]}"; do
        local log=$logs/${names[index]}.log
        if wait "${processes[index]}" && ! grep -q '^SKIPPED' "$log"; then
            echo "PASS ${names[index]}"
        else
            echo "FAIL ${names[index]}: see $log"
            failures=$((failures + 1))
        fi
        grep -E -m 12 '^(ok|SKIPPED|FAILED|error|cases|entries)|SUMMARY' "$log" | sed 's/^/     /' || true
    done
    names=() processes=()
}

check=("$binary" check --device cuda)
if [[ $only != sanitizer ]]; then
    # One at a time: each takes every core, or much of the GPU's memory.
    for architecture in "${architectures[@]}"; do
        start "$architecture-table" "${check[@]}" --arch "$architecture"
        finish
        start "$architecture-random" "${check[@]}" --arch "$architecture" --random "$random" random/
        finish
        start "$architecture-proofs" env CUDA_CACHE_DISABLE=1 "${check[@]}" --arch "$architecture" --proofs proof/
        finish
    done
fi
if [[ $only != checks ]]; then
    for architecture in "${architectures[@]}"; do
        for tool in memcheck racecheck initcheck synccheck; do
            # The library asks the driver about cluster sizes that it may refuse, and checks every
            # other call's status itself.
            start "$architecture-$tool" "$sanitizer" --tool "$tool" --error-exitcode 1 --report-api-errors no \
                "${check[@]}" --arch "$architecture" --size small --jobs 1
        done
    done
    finish
fi

echo "$failures steps failed, in $SECONDS s. The logs are in $logs."
((failures == 0))
