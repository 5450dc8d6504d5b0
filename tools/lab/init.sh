#!/bin/sh
# PID 1 of the lab, run by BusyBox: mounts the host's files over 9p, runs the command, and powers off.
# If it fails, the kernel panics and run.sh shows the console.
set -eu

# mount_9p TAG OPTIONS DIRECTORY
mount_9p() {
    mkdir -p "$3"
    mount -t 9p -o "trans=virtio,version=9p2000.L,msize=512000,$2" "$1" "$3"
}

load_modules() {
    while read -r module; do
        case $module in
        # The kernel passes npt=N from its command line to init as an environment variable.
        kvm_amd) insmod "/modules/$module.ko" "npt=${npt:?}" ;;
        *) insmod "/modules/$module.ko" ;;
        esac
    done </modules/order
}

mount_root() {
    mount_9p host ro,cache=loose /host
    mount -t proc proc /host/proc
    mount -t sysfs sysfs /host/sys
    mount -t devtmpfs devtmpfs /host/dev
    mkdir /host/dev/pts /host/dev/shm
    mount -t devpts devpts /host/dev/pts
    mount -t tmpfs tmpfs /host/dev/shm
    ln -s /proc/self/fd /host/dev/fd
    ln -s fd/0 /host/dev/stdin
    ln -s fd/1 /host/dev/stdout
    ln -s fd/2 /host/dev/stderr
    mount -t tmpfs -o mode=755 tmpfs /host/run

    # /tmp shows the host's files, and keeps changes in memory.
    layers=/host/run/tmp
    mkdir -p $layers/work
    mkdir -m 1777 $layers/upper
    mount -t overlay -o lowerdir=/host/tmp,upperdir=$layers/upper,workdir=$layers/work overlay /host/tmp

    # Writes to these two go straight to the host, so they survive a timeout.
    mount_9p exchange cache=mmap /host/run/lab
    mount_9p directory cache=mmap "/host$(readlink /host/run/lab/directory)"
}

# kill_all_but PID PID. Stops every process first, so that none can fork meanwhile.
kill_all_but() {
    kill -STOP -1
    for process in /proc/[0-9]*; do
        case ${process#/proc/} in
        1 | "$1" | "$2") ;;
        *) kill -KILL "${process#/proc/}" 2>/dev/null || : ;;
        esac
    done
    kill -CONT -1
}

run_command() {
    ip link set lo up
    # Use pipes: with plain files, a command that opens /dev/stdout would truncate its output.
    mkfifo /run/init/stdout /run/init/stderr
    cat /run/init/stdout >>/run/lab/stdout &
    stdout_relay=$!
    cat /run/init/stderr >>/run/lab/stderr &
    stderr_relay=$!

    status=0
    (exec env -i setsid /bin/sh /run/lab/command </dev/null >/run/init/stdout 2>/run/init/stderr) || status=$?
    # Processes that the command left behind would hold the pipes open.
    kill_all_but $stdout_relay $stderr_relay
    wait $stdout_relay $stderr_relay
    sync
    echo $status >/run/lab/status
}

if [ "$0" = /init ]; then
    /bin/busybox --install -s /bin
    load_modules
    mount_root
    mkdir /host/run/init
    cp /init /bin/busybox /host/run/init
    exec switch_root /host /run/init/busybox sh /run/init/init
fi

/run/init/busybox --install -s /run/init
export PATH=/run/init
run_command
poweroff -f
