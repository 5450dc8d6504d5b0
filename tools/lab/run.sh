#!/bin/sh
# Runs a command on a Linux that has a real /dev/kvm, inside QEMU with TCG. See docs/internals/lab.md.
set -eu

usage='usage: tools/lab/run.sh [--cpus N] [--no-npt] [--without FEATURE] [--cmdline TEXT] [--timeout SECONDS] [--] COMMAND...'
here=$(dirname -- "$(readlink -f -- "$0")")

# fail STATUS MESSAGE
fail() {
    printf 'lab: %s\n' "$2" >&2
    exit "$1"
}

# require_positive OPTION VALUE
require_positive() {
    case $2 in
    '' | 0* | *[!0-9]*) fail 2 "$1 needs a whole number above 0, not '$2'" ;;
    esac
}

# Prints each argument as one shell word. The dot protects trailing newlines.
quote() {
    for word; do
        word=$(printf '%s.' "$word" | LC_ALL=C sed "s/'/'\\\\''/g")
        printf " '%s'" "${word%.}"
    done
}

# Prints a path as the value of a QEMU option, where a comma is written twice.
qemu_value() {
    printf '%s' "$1" | sed 's/,/,,/g'
}

# Prints the root of a Debian package's tree in ptvmm's cache.
package() {
    "$ptvmm" image build --package "$1" || fail 125 "cannot fetch $1"
}

# Copies a module into the initramfs, and lists it after those that it depends on.
add_module() (
    name=$(printf '%s' "$1" | tr - _)
    copy=$initramfs/modules/$name.ko
    [ ! -e "$copy" ] || return 0
    file=$(grep -m 1 -E "/$(printf '%s' "$name" | sed 's/_/[-_]/g')\.ko(\.xz)?$" "$scratch/modules") ||
        fail 125 "$linux has no module $name"
    case $file in
    *.xz) "$busybox" xzcat "$file" ;;
    *) cat "$file" ;;
    esac >"$copy"
    for dependency in $(grep -azm 1 '^depends=' "$copy" | cut -d = -f 2 | tr ',\0' '  '); do
        add_module "$dependency"
    done
    echo "$name" >>"$initramfs/modules/order"
)

build_initramfs() {
    mkdir -p "$initramfs/bin" "$initramfs/modules"
    cp "$busybox" "$initramfs/bin/busybox"
    ln -s busybox "$initramfs/bin/sh"
    install -m 755 "$here/init.sh" "$initramfs/init"
    find "$linux" -name '*.ko*' >"$scratch/modules"
    for module in virtio_pci 9pnet_virtio 9p overlay kvm_amd; do
        # Newer kernels have some of them built in.
        if ! find "$linux" -maxdepth 5 -name modules.builtin -exec cat {} + | grep -q "/$module\.ko$"; then
            add_module "$module"
        fi
    done
    (cd "$initramfs" && find . | "$busybox" cpio -o -H newc -R 0:0 2>/dev/null) >"$scratch/initramfs.cpio"
}

# Fills the exchange directory, /run/lab in the guest, which carries the command in and its output out.
prepare_exchange() {
    mkdir -p "$exchange/bin"
    # A copy, so that a build on the host cannot change the program under the lab.
    cp "$ptvmm" "$exchange/bin/ptvmm"
    : >"$exchange/stdout"
    : >"$exchange/stderr"
    ln -s "$directory" "$exchange/directory"
    {
        printf 'export%s\n' "$(quote "PATH=/run/lab/bin:$PATH" PTVMM=/run/lab/bin/ptvmm)"
        for name in HOME XDG_CACHE_HOME; do
            if value=$(printenv "$name"); then
                printf 'export%s\n' "$(quote "$name=$value")"
            fi
        done
        printf 'cd%s || exit 125\nexec%s\n' "$(quote "$directory")" "$(quote "$@")"
    } >"$exchange/command"
}

# Prints the path of a program that starts QEMU.
find_qemu() {
    # Under SVM, QEMU 7.2 now and then loses the interrupt of the lab's timer, and halts for good.
    if [ "$npt" = 1 ]; then
        "$ptvmm" image build --qemu || fail 125 'cannot fetch QEMU'
        return
    fi
    # But under 11.1, a guest with shadow paging halts at its first page fault.
    root=$(package qemu-system-x86)
    libraries=$root/usr/lib/x86_64-linux-gnu
    printf '#!/bin/sh\nexec env%s "$@"\n' "$(quote \
        "LD_LIBRARY_PATH=$libraries:$root/lib/x86_64-linux-gnu:$root/usr/lib" "QEMU_MODULE_DIR=$libraries/qemu" \
        "$root/usr/bin/qemu-system-x86_64" -L "$root/usr/share/qemu" -L "$root/usr/share/seabios")" >"$scratch/old-qemu"
    chmod +x "$scratch/old-qemu"
    echo "$scratch/old-qemu"
}

start_qemu() {
    virtfs=local,security_model=none,multidevs=remap
    # The kernel's timer checks and crypto self-tests are unreliable or slow under TCG.
    cmdline='console=ttyS0 quiet panic=-1 mitigations=off tsc=reliable no_timer_check cryptomgr.notests'
    timeout --foreground --kill-after 5 "$time_limit" "$qemu" \
        -accel tcg -cpu "max,la57=off$cpu_flags" -smp "$cpus" -m 3G \
        -nodefaults -no-user-config -no-reboot -display none -serial "file:$scratch/console" \
        -kernel "$vmlinux" -initrd "$scratch/initramfs.cpio" -append "$cmdline npt=$npt $extra_cmdline" \
        -virtfs "$virtfs,mount_tag=host,readonly=on,path=/" \
        -virtfs "$virtfs,mount_tag=directory,path=$(qemu_value "$directory")" \
        -virtfs "$virtfs,mount_tag=exchange,path=$(qemu_value "$exchange")" \
        </dev/null >"$scratch/qemu" 2>&1 &
    qemu_pid=$!
}

# Prints a file as it grows, until QEMU exits. Stops QEMU if the reader of the output goes away.
follow() {
    tail -c +1 -f -s 0.1 --pid "$qemu_pid" "$1" || {
        : >"$scratch/output-closed"
        kill "$qemu_pid" 2>/dev/null
    }
}

# shellcheck disable=SC2317 # The EXIT trap calls it.
clean_up() {
    [ -z "$qemu_pid" ] || kill "$qemu_pid" 2>/dev/null || :
    wait
    rm -rf "$scratch"
}

cpus=1 npt=1 time_limit=600 cpu_flags='' extra_cmdline=''
while [ $# -gt 0 ]; do
    case $1 in
    --cpus) require_positive "$1" "${2-}" && cpus=$2 && shift ;;
    --timeout) require_positive "$1" "${2-}" && time_limit=$2 && shift ;;
    --no-npt) npt=0 ;;
    --without) cpu_flags=$cpu_flags,${2?$usage}=off && shift ;;
    --cmdline) extra_cmdline=${2?$usage} && shift ;;
    -h | --help) echo "$usage" && exit ;;
    --) shift && break ;;
    -*) fail 2 "unknown option $1; $usage" ;;
    *) break ;;
    esac
    shift
done
[ $# -gt 0 ] || fail 2 "no command; $usage"

directory=$(pwd -P)
[ "$directory" != / ] || fail 2 'the working directory is writable in the lab: start from another than /'
ptvmm=$(command -v -- "${PTVMM:-$here/../../target/release/ptvmm}") || :
if [ ! -f "$ptvmm" ] || [ ! -x "$ptvmm" ]; then
    fail 125 "cannot run ${PTVMM:-target/release/ptvmm}: run 'make build', or set PTVMM"
fi

# The lab has no network, so ptvmm's own kernels are fetched here too.
"$ptvmm" image build >/dev/null
busybox=$(find "$(package busybox-static)" -type f -path '*/bin/busybox')
[ -n "$busybox" ] || fail 125 'found no busybox in busybox-static'
# The cloud kernel lacks 9p. QEMU boots the unpacked one through PVH, which saves seconds.
linux=$(package linux-image-amd64)
vmlinux=$("$ptvmm" image build --kernel "$(find "$linux/boot" -name 'vmlinuz-*')")

qemu_pid=
scratch=$(mktemp -d -t ptvmm-lab.XXXXXX)
initramfs=$scratch/initramfs exchange=$scratch/exchange
trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

qemu=$(find_qemu)
build_initramfs
prepare_exchange "$@"
start_qemu
follow "$exchange/stdout" &
follow "$exchange/stderr" >&2 &
qemu_status=0
wait "$qemu_pid" || qemu_status=$?
qemu_pid=
wait

[ ! -e "$scratch/output-closed" ] || exit 141
[ ! -s "$exchange/status" ] || exit "$(cat "$exchange/status")"
[ "$qemu_status" != 124 ] || fail 124 "the time limit of $time_limit s ran out; --timeout raises it"
tail -q -n 60 "$scratch/console" "$scratch/qemu" >&2 2>/dev/null || :
fail 125 'the lab stopped before the command ended'
