#!/bin/sh
# Runs the perf unpacked beside this directory. The libraries are named to the loader, because
# LD_LIBRARY_PATH would also reach the programs that perf traces.
root=${0%/*}/..
# A perf from another distribution has come with its own C library.
loader=$root/usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2
test -e "$loader" || loader=/lib64/ld-linux-x86-64.so.2
exec "$loader" --argv0 perf \
    --library-path "$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu:$root/usr/lib" \
    "$root/usr/bin/perf" --exec-path="$root/usr/lib/perf-core" "$@"
