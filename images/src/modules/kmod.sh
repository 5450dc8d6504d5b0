#!/bin/sh
# Runs the kmod that is unpacked next to this directory. It picks its tool by argv[0].
root=${0%/*}/../root
LD_LIBRARY_PATH=$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu exec "${0%/*}/../names/${0##*/}" "$@"
