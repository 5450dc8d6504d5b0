#!/bin/sh
# Runs the kmod that is unpacked beside this directory, which takes its job from the name it has.
root=${0%/*}/../root
LD_LIBRARY_PATH=$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu exec "${0%/*}/../names/${0##*/}" "$@"
