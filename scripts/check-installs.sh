#!/usr/bin/env bash
# Proves each way of getting rowfuse with cargo, by running its main job outside the checkout, where
# neither .cargo/config.toml nor rust-toolchain.toml applies. It needs no GPU.
#
# Usage: scripts/check-installs.sh [git] [package] [dependency] [toolkit]     (default: all)
#
# Set CARGO_TARGET_DIR to keep the builds for the next run.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

export CUDA_LIBRARY_PATH=/
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$scratch/target}")
export CARGO_TARGET_DIR
export ROWFUSE_BUILD_CACHE=${ROWFUSE_BUILD_CACHE:-$CARGO_TARGET_DIR/rowfuse-cache}

# A repository of the working tree as it is now, so that uncommitted changes are checked too.
repository=$scratch/rowfuse
snapshot() {
    git init --quiet "$repository"
    git -C "$checkout" --git-dir="$repository/.git" --work-tree=. add --all
    git -C "$repository" -c user.name=rowfuse -c user.email= -c commit.gpgsign=false \
        commit --quiet --no-verify --message Snapshot
    git -C "$repository" checkout --quiet .
}

# The benchmark checks each cell's result before it times it, and fails if one is wrong.
bench=(bench --device sim --shapes 4x512 --dtypes bf16 --warmup-ms 0 --rep-ms 1)

check_git() {
    cargo install --debug --locked --git "file://$repository" --root "$scratch/installed" host
    "$scratch/installed/bin/rowfuse" "${bench[@]}"
}

check_package() {
    rm -f "$CARGO_TARGET_DIR"/package/*.crate
    # Cargo's own verification would reuse an earlier run's crates of the same version.
    cargo package --workspace --no-verify --locked --manifest-path "$repository/Cargo.toml"
    local name
    mkdir -p crates/.cargo
    for name in host {gpu,tool}-kernels rowfuse-{builder,device,ops,rows,runtime,simulator,tiles}; do
        mkdir -p "crates/$name"
        tar -xmzf "$CARGO_TARGET_DIR/package/$name"-[0-9]*.crate -C "crates/$name" --strip-components 1
        # The crates are on no registry, so they are told where to find each other.
        printf '%s = { path = "%s" }\n' "$name" "$scratch/crates/$name"
    done | grep -v '^host ' | cat <(echo '[patch.crates-io]') - > crates/.cargo/config.toml
    # The GPU's own cargo runs in the target folder, which must lie below the patches to find them.
    (cd crates/host && CARGO_TARGET_DIR=$scratch/crates/target cargo run -- "${bench[@]}")
}

check_dependency() {
    mkdir -p user/src
    cp "$repository/scripts/installs/user.rs" user/src/main.rs
    cat > user/Cargo.toml <<MANIFEST
[package]
name = "user"
edition = "2024"

[dependencies]
cust = "0.3.2"
host = { git = "file://$repository", default-features = false }

[features]
sim = ["host/sim"]
MANIFEST
    cargo run --manifest-path user/Cargo.toml
    cargo run --manifest-path user/Cargo.toml --features sim
}

check_toolkit() {
    cp -r "$repository/examples/own-kernel" .
    sed -i "s|path = \"../../crates/[a-z]*\"|git = \"file://$repository\"|" own-kernel/Cargo.toml
    cargo test --manifest-path own-kernel/Cargo.toml
    ROWFUSE_GPU_CLIPPY=1 cargo clippy --manifest-path own-kernel/Cargo.toml --workspace --all-targets -- -D warnings
}

(($#)) || set -- git package dependency toolkit
for way in "$@"; do
    if ! declare -F "check_$way" > /dev/null; then
        echo "error: '$way' is not one of git, package, dependency and toolkit" >&2
        exit 2
    fi
done

snapshot
cd "$scratch"
for way in "$@"; do
    echo "== $way"
    "check_$way"
done
echo "== passed: $*"
