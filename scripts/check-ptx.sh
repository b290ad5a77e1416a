#!/usr/bin/env bash
# Assembles every entry of both architectures with ptxas. It fails on what would slow a kernel down
# without making it wrong: a stack frame, a spill, a panic path, a call, or a lost 16-byte access.
# It also fails on a barrier that the compiler has copied, which would hang one.
# Then it assembles one type of each entry for the later cards, and with the ptxas that OLD_PTXAS
# names, if it is set. There it fails only on a refusal.
# It needs ptxas 12.8 or later (conda-forge's cuda-nvcc-tools has it), and no GPU.
#
# Usage: scripts/check-ptx.sh [--own-cards] [--in FOLDER] [PREFIX]
#
# --own-cards leaves out f16, the later cards and the old ptxas, but for the modules that sm_89 rewrites.
# PREFIX picks the entries whose names start with it. FOLDER holds sm_80/ and sm_90/, and is by
# default that of a build of the checkout, which ROWFUSE_PTX may limit to one of them.
set -euo pipefail

# Entries that have no 16-byte load or store by design.
narrow() {
    case $1 in
        # They read a value or two for each row.
        count_targets_* | sum_losses_*) ;;
        # They add up columns that are not aligned, a lane at a time.
        sum_shares_bf16 | sum_shares_f16 | sum_shares_f32) ;;
        sum_sections_bf16 | sum_sections_f16 | sum_sections_f32) ;;
        # The benchmark's plain baseline, and its copy of one column.
        bench_unfused_* | bench_column_*) ;;
        # A product moves whole panels, or else the pairs of values that a lane has.
        linear_*) ;;
        # The guide's steps before wide loads.
        guide_naive_* | guide_coalesced_* | guide_shuffles_*) ;;
        *) return 1 ;;
    esac
}

# Entries that only write: they make the benchmark's data.
reads_nothing() { [[ $1 == bench_fill_* || $1 == bench_targets_* ]]; }

# Entries that write only a value or two for each row.
writes_no_row() { [[ $1 == cross_entropy_alone_* || $1 == log_probs_* && $1 != *_backward_* ]]; }

# The most stack that an entry may have, in bytes. Where the warpgroups take turns, each holds 192
# sums in 232 registers, so an epilogue may spill. The other warpgroup's products hide that.
allowed_stack() {
    case $1 in
        linear_wgmma_128x192_* | linear_wgmma_192x128_* | linear_wgmma_glu_* | linear_wgmma_head_*) echo 640 ;;
        *) echo 0 ;;
    esac
}

# Prints one line for each fault of the module in file $1.
faults() {
    local file=$1 entry target report
    entry=$(basename "$file" .ptx)
    target=$(awk '$1 == ".target" { print $2 }' "$file")
    fault() { echo "$target $entry: $1"; }

    if ! report=$(ptxas -v --gpu-name "$target" -o "$scratch/$target-$entry" "$file" 2>&1); then
        fault "ptxas refuses it: ${report//$'\n'/ }"
        return
    fi
    # Asking for the zeros means that a report in another format fails too.
    local usage stack
    usage=$(grep -o '[0-9]* bytes stack frame.*' <<< "$report") || usage="no figures from ptxas"
    stack=$(allowed_stack "$entry")
    [[ $usage =~ ^([0-9]+)\ bytes ]] && ((BASH_REMATCH[1] <= stack)) || fault "a stack frame ($usage)"
    ((stack > 0)) || [[ $usage == *", 0 bytes spill stores, 0 bytes spill loads"* ]] || fault "a spill ($usage)"
    if grep -q '\.local\b' "$file"; then fault "an array in local memory"; fi
    if [[ $report == *"Potential Performance Loss"* ]]; then fault "a wait after every wgmma, or an ignored setmaxnreg"; fi
    # An engine checks its launch, and gives up on a stage that never comes. The routes and casts check their indices.
    # The sum of the losses may stop at a bad target.
    if [[ $entry != @(linear_@(mma|wgmma|sum|routes|cast)|sum_losses)_* ]] && grep -qw trap "$file"; then fault "a panic path"; fi
    if grep -q '^\.func\|^\.visible \.func' "$file"; then fault "a call that is not inlined"; fi

    # The compiler must not copy a barrier into both arms of a branch, and these tempt it to. They have
    # one barrier in the reduction, one after the rows, two in each of two merges, and one for the table.
    if [[ $entry == rms_backward_@(ragged|in_step)_* && $(grep -c 'bar\.sync' "$file") != 7 ]]; then
        fault "a copied barrier"
    fi

    if narrow "$entry"; then return; fi
    # Rows are copied past L1. The other kind of copy, for weights and scalars, does not count.
    reads_nothing "$entry" || grep -Eq 'ld\.global\.(L2::cache_hint\.)?v4\.|cp\.async\.cg\..*, 16[,;]' "$file" ||
        fault "no 16-byte load"
    if writes_no_row "$entry"; then return; fi
    # A span of FP8 is 8 bytes.
    if [[ $entry == *_fp8_* ]]; then
        grep -q 'st\.global\.v2\.' "$file" || fault "no 8-byte store"
    else
        grep -q 'st\.global\.v4\.' "$file" || fault "no 16-byte store"
    fi
}

# Prints a line if the assembler $1 refuses, for the card $2, the module in file $3.
refusal() {
    local report file=$3
    if [[ $2 == sm_89 ]]; then
        # As `for_ada` in the runtime rewrites it.
        file=$scratch/sm_89-$(basename "$3")
        sed 's/\.target sm_80/.target sm_89/; s|// sm_89: ||' "$3" > "$file"
    fi
    report=$("$1" --gpu-name "$2" -o /dev/null "$file" 2>&1) ||
        echo "$2 $(basename "$3" .ptx): $1 refuses it: ${report//$'\n'/ }"
}

# Prints the jobs for the assembler $1 and the card $2, on the modules of architecture $3. Of each
# entry it takes the first that exists of the types that follow. A lower -O would save next to nothing.
jobs_for() {
    local assembler=$1 card=$2 architecture=$3 file type
    shift 3
    for file in "${files[@]}"; do
        [[ $file == */$architecture/*.ptx ]] || continue
        if grep -q '^\.target sm_90a' "$file"; then
            [[ $card != sm_90 ]] || printf '%s\0' "$assembler" sm_90a "$file"
            continue
        fi
        for type; do
            if [[ -s ${file%_*}_$type.ptx ]]; then break; fi
        done
        # An entry need not have a type in its name.
        if [[ $file == *_$type.ptx || $file != *_@(bf16|f16|f32).ptx ]]; then
            printf '%s\0' "$assembler" "$card" "$file"
        fi
    done
}

# Prints the jobs for the modules that are rewritten for sm_89. The f16 ones convert as the bf16 ones do.
ada_jobs() {
    local file
    for file in "${files[@]}"; do
        if [[ $file != *_f16.ptx ]] && grep -q '// sm_89: ' "$file"; then printf '%s\0' ptxas sm_89 "$file"; fi
    done
}

# The passes over an architecture prefer different types, so that between them they see every module.
further_jobs() {
    jobs_for ptxas sm_86 sm_80 f16 bf16 f32
    jobs_for ptxas sm_89 sm_80 f32 bf16 f16
    jobs_for ptxas sm_100 sm_90 f32 bf16 f16
    jobs_for ptxas sm_120 sm_90 f16 bf16 f32
    if [[ -n ${OLD_PTXAS:-} ]]; then
        jobs_for "$OLD_PTXAS" sm_80 sm_80 bf16 f16 f32
        jobs_for "$OLD_PTXAS" sm_90 sm_90 bf16 f16 f32
    fi
}

# Prints a sound module, whose kernel holds 56 loads' worth of registers at once.
specimen() {
    local index
    cat <<'PTX'
.version 8.1
.target sm_80
.address_size 64
.visible .entry specimen(.param .u64 address)
.maxnreg 255
{
.reg .b64 %address;
.reg .b32 %a<56>, %b<56>, %c<56>, %d<56>;
ld.param.u64 %address, [address];
PTX
    for index in {0..55}; do
        echo "ld.global.v4.u32 {%a$index, %b$index, %c$index, %d$index}, [%address+$((16 * index))];"
    done
    echo "bar.sync 0;"
    for index in {0..55}; do
        echo "st.global.v4.u32 [%address+$((16 * index))], {%d$index, %c$index, %b$index, %a$index};"
    done
    printf 'ret;\n}\n'
}

# Edits the specimen with the sed script $2, and demands the fault $1, or none if that is empty.
# $3 is the entry's name.
expect() {
    local file=$scratch/${3:-specimen}.ptx found
    specimen | sed -E "$2" > "$file"
    found=$(faults "$file")
    if [[ -z $1 && -n $found || -n $1 && $found != *": $1"* ]]; then
        echo "error: the check is broken: it should find '${1:-nothing}', but finds '$found'" >&2
        exit 2
    fi
}

self_check() {
    local indexed_array='.local .align 4 .b8 array[256]; .reg .b32 %at;'
    indexed_array+=' st.local.u32 [%a0], %b0; mov.u32 %at, array; st.local.u32 [%at], %c0;'
    indexed_array+=' add.u32 %at, %at, %a1; ld.local.u32 %d0, [%at];'
    local halve_stores='s/st.global.v4(.*), %b[0-9]+, %a[0-9]+/st.global.v2\1/'
    local helper='s/^.address_size 64/&\n.func helper() { ret; }/'
    expect "" ""
    expect "a stack frame" "s/bar.sync 0;/& $indexed_array/"
    expect "a spill" "s/maxnreg 255/maxnreg 32/"
    expect "a spill" "s/maxnreg 255/maxnreg 32/" linear_wgmma_128x256_bf16
    expect "" "s/maxnreg 255/maxnreg 128/" linear_wgmma_glu_bf16
    expect "a stack frame" "s/maxnreg 255/maxnreg 32/" linear_wgmma_glu_bf16
    expect "an array in local memory" "s/bar.sync 0;/& $indexed_array/" linear_wgmma_glu_bf16
    expect "a call that is not inlined" "$helper" linear_wgmma_glu_bf16
    expect "a panic path" "s/ret;/trap;/"
    expect "a panic path" "s/ret;/trap;/" count_targets_bf16
    expect "" "s/ret;/trap;/" linear_routes_sort_bf16
    expect "a call that is not inlined" "$helper"
    expect "no 16-byte load" 's/ld.global.v4(.*), %c[0-9]+, %d[0-9]+/ld.global.v2\1/'
    expect "no 16-byte store" "$halve_stores"
    expect "" "$halve_stores" specimen_fp8_bf16
    expect "no 8-byte store" "" specimen_fp8_bf16
    expect "" 's/bar.sync 0;/&\n&\n&\n&\n&\n&\n&/' rms_backward_ragged_bf16
    expect "a copied barrier" 's/bar.sync 0;/&\n&\n&\n&\n&\n&\n&\n&/' rms_backward_in_step_bf16
    expect "ptxas refuses it" "s/ret;/nonsense;/"

    specimen | sed 's|ret;|// sm_89: nonsense;|' > "$scratch/specimen.ptx"
    if [[ $(refusal ptxas sm_89 "$scratch/specimen.ptx") != *"refuses it"* ]]; then
        echo "error: the check is broken: it should assemble what is a comment before sm_89" >&2
        exit 2
    fi

    # Only its own card takes a module whose target ends in `a`.
    specimen | sed 's/sm_80/sm_90a/' > "$scratch/specimen.ptx"
    if [[ $(refusal ptxas sm_100 "$scratch/specimen.ptx") != *"refuses it"* ]]; then
        echo "error: the check is broken: it should find that sm_100 refuses sm_90a" >&2
        exit 2
    fi
}

# Builds the program, and prints the folders where the build scripts leave the modules. Asking for
# an example gives the dependencies the features that they have in `cargo test`, whose work is reused.
built_modules() {
    cd "$(dirname "$0")/.."
    ROWFUSE_PTX=${ROWFUSE_PTX:-all} cargo build --example guide --message-format json-render-diagnostics |
        sed -n '/"build-script-executed".*ROWFUSE_KERNEL_BUILD/s/.*"out_dir":"\([^"]*\)".*/\1/p'
}

for assembler in ptxas ${OLD_PTXAS:+"$OLD_PTXAS"}; do
    if ! command -v "$assembler" > /dev/null; then
        echo "error: $assembler is not on the PATH" >&2
        exit 2
    fi
done
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
self_check

further=further_jobs left_out=/
if [[ ${1:-} == --own-cards ]]; then
    further=ada_jobs left_out='*_f16.ptx'
    shift
fi
if [[ ${1:-} == --in ]]; then
    folders=("${2:?--in needs a folder}")
    shift 2
else
    mapfile -t folders < <(built_modules)
fi
mapfile -t files < <(find "${folders[@]:?the build failed}" -path "*/sm_*/${1:-}*.ptx" ! -path "$left_out" -size +0)
if ((${#files[@]} == 0)); then
    echo "error: no entry in ${folders[*]} starts with '${1:-}'" >&2
    exit 2
fi

export scratch
export -f faults refusal allowed_stack narrow reads_nothing writes_no_row
# shellcheck disable=SC2016 # The inner shell expands it.
found=$({
    printf '%s\0' "${files[@]}" | xargs -0 -n 1 -P 2 bash -euc 'faults "$1"' faults &&
        "$further" | xargs -0 -r -n 3 -P 2 bash -euc 'refusal "$@"' refusal
} | sort)
if [[ -n $found ]]; then
    echo "$found"
    echo "error: the faults above were found in ${#files[@]} modules" >&2
    exit 1
fi
echo "${#files[@]} modules have no undue stack frame, spill, panic path, copied barrier or lost 16-byte access"
[[ $further == ada_jobs ]] ||
    echo "Each entry also assembles for sm_86 and sm_89, or sm_100 and sm_120${OLD_PTXAS:+, and with $OLD_PTXAS}"
