#!/usr/bin/env bash
# Prints each entry's registers and machine instructions, to compare two builds with `diff`.
# It needs ptxas and cuobjdump (conda-forge's cuda-nvcc-tools, cuda-cuobjdump and cuda-nvdisasm).
#
# Usage: scripts/count-instructions.sh FOLDER     where FOLDER holds sm_*/ENTRY.ptx
set -euo pipefail

count() {
    local target cubin registers instructions
    target=$(basename "$(dirname "$1")")
    cubin=$scratch/$target-$(basename "$1" .ptx)
    registers=$(ptxas -v --gpu-name "$(awk '$1 == ".target" { print $2 }' "$1")" -o "$cubin" "$1" 2>&1 | grep -oP 'Used \K\d+')
    instructions=$(cuobjdump --dump-sass "$cubin" | grep -P '^\s+/\*[0-9a-f]{4,}\*/' | grep -vc NOP)
    echo "$target $(basename "$1" .ptx) $registers $instructions"
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export scratch
export -f count
# shellcheck disable=SC2016 # The inner shell expands it.
find "${1:?give a folder}"/sm_* -name '*.ptx' -size +0 -print0 | xargs -0 -n 1 -P 2 bash -euc 'count "$1"' count | sort
