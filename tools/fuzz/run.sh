#!/bin/sh
# Usage: tools/fuzz/run.sh SECONDS [TARGET...]
# Fuzzes each target, or all, for that long. Corpora and crashing inputs are kept in target/fuzz.
set -eu
cd "$(dirname "$0")/../.."

seconds=$1
shift
root=$PWD/target/fuzz
cargo run --quiet --locked --bin fuzz -- "$root/corpus"
# Sanitizers need a nightly compiler, and would not see into translated code. Guard pages do.
cargo fuzz build --fuzz-dir tools/fuzz --sanitizer none --debug-assertions --codegen-units 16 --target-dir "$root" fuzz

if [ $# -eq 0 ]; then
    for corpus in "$root"/corpus/*; do set -- "$@" "${corpus##*/}"; done
fi
# A share is writable, so its files need a bound.
ulimit -f 1048576
trap '' XFSZ
for target; do
    TARGET=$target "$root/x86_64-unknown-linux-gnu/release/fuzz" "$root/corpus/$target" -max_total_time="$seconds" \
        -timeout=10 -max_len=8192 -len_control=0 -handle_xfsz=0 -artifact_prefix="$root/$target-"
done
