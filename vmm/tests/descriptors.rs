//! A command has the descriptors that ptvmm was started with.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use crate::common::{Output, Vm, on_both_kernels};

on_both_kernels!(new: files_and_pipes_work_as_they_do_here);

fn output_of(mut command: Command) -> Output {
    command.output().unwrap().into()
}

/// Runs `outer` with `"$@"` as `env` here, and as a guest. The two must print the same.
fn as_here(kernel: &str, outer: &str, inner: &str) -> String {
    let [here, there] = [Vm::new(), Vm::new().kernel(kernel)];
    for vm in [&here, &there] {
        vm.write("inner", inner);
    }
    let mut native = Command::new("bash");
    native.args(["-ec", outer, "bash", "env"]).current_dir(here.dir());
    let [native, guest] = [native, there.under_bash(outer, &["env"])].map(output_of);
    assert_eq!(guest.stderr, native.stderr);
    let printed = guest.success();
    assert_eq!(printed, native.success());
    printed
}

fn files_and_pipes_work_as_they_do_here(kernel: &str) {
    let outer = r#"
        seq 5 > lines; echo old > log; echo 0123456789 > both; mkdir dir; touch dir/entry lock
        seq 300000 > large
        exec 3> out 4< lines 5>> log 6<> both 7< <(seq 3) 8< dir 9< lock
        exec 10< lines 11<&4 18> gone 17< gone
        exec 13< <(seq 3) 14> /dev/null 15> /dev/full 200< <(cat large) 201> >(md5sum > sum)
        summer=$!; rm gone; echo before >&3
        seq 3 | { "$@" bash inner <(echo a) <(echo b) 16>&1; echo stdin: $(cat); }
        echo after >&3; exec 201>&-; wait $summer
        echo 4: $(cat <&4); echo 7: $(cat <&7); echo 10: $(cat <&10); echo 13: $(cat <&13)
        flock -n lock true || echo still locked
        cat out log both sum - <&17"#;
    let inner = r#"
        diff "$1" "$2"; test -p "$1" && test -f /dev/fd/4 && echo kinds
        echo during >&3; echo new >&5; echo deleted >&18; echo nothing >&14
        read -u 4 a; read -u 11 b; read -u 10 c; read -u 7 d; read e; echo $a $b $c $d $e
        read -u 6 -N 3 f; echo -n XY >&6; cat /dev/fd/6 /dev/fd/4; ls /dev/fd/8/
        echo one; echo two >&16; echo three > /dev/fd/16; echo four > /dev/fd/1
        flock 9; cat <&200 >&201
        echo lost 2> /dev/null >&15 || echo full
        echo wrong 2> /dev/null >&4 || echo read-only
        ls /dev/fd/ | grep -cx -e 3 -e 201; test -e /dev/fd/99 || echo no 99"#;
    let printed = as_here(kernel, outer, inner);
    for part in ["< a\n---\n> b\n", "stdin: 2 3\n4: 3 4 5\n7: 2 3\n", "before\nduring\nafter\n"] {
        assert!(printed.contains(part), "{printed}");
    }
}

#[test]
fn a_pipe_ends_when_either_side_closes_it() {
    let outer = r#"
        mkfifo gate 3 4 6; exec 5<> gate
        { cat; echo ended >&5; } < 3 & head -1 < 4 &
        { timeout 300 sh -c 'until test -e go; do sleep 0.1; done'; wc -c; } < 6 &
        "$@" bash inner 3> 3 4> 4 6> 6; wait"#;
    // Nobody reads descriptor 6 for a while, which must hold up nothing else.
    let inner = r#"
        head -c 3000000 /dev/zero 3>&- >&6 &
        echo said >&3; exec 3>&-; read -u 5 word; echo $word
        yes >&4; echo $?; touch go; wait"#;
    let printed = as_here("6.12", &format!("{{ {outer}; }} | sort"), inner);
    assert_eq!(printed, "141\n3000000\nended\nsaid\ny\n");
}

#[test]
fn sockets_keep_their_type_and_what_is_unread() {
    let outer = r#"python3 - "$@" <<'END'
import socket, subprocess, sys
pairs = [socket.socketpair(type=it) for it in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_DGRAM)]
for ours, _ in pairs:
    for message in b'first', b'second', b'third':
        ours.send(message)
numbers = [theirs.fileno() for _, theirs in pairs]
child = subprocess.Popen(sys.argv[1:] + ['python3', 'inner', *map(str, numbers)], pass_fds=numbers)
heard = [ours.recv(5) for ours, _ in pairs] + [ours.recv(99) for ours, _ in pairs[1:]]
heard += [pairs[0][0].makefile('rb').read()]
print(child.wait(), heard, [theirs.recv(99) for _, theirs in pairs])
pairs[1][1].send(b'still open')
print(pairs[1][0].recv(99))
END"#;
    let inner = "import socket, sys
each = [socket.socket(fileno=int(it)) for it in sys.argv[1:]]
for it in each:
    it.send(it.recv(5).upper())
    it.send(it.type.name.encode())
each[0].shutdown(socket.SHUT_WR)";
    let printed = as_here("6.12", outer, inner);
    assert!(printed.contains("[b'secondthird', b'second', b'second']"), "{printed}");
}

#[test]
fn a_datagram_may_be_empty() {
    let (vm, (ours, theirs)) = (Vm::new(), UnixDatagram::pair().unwrap());
    let messages: [&[u8]; 3] = [b"", &[7; 100_000], b""];
    messages.iter().for_each(|it| assert_eq!(ours.send(it).unwrap(), it.len()));
    let echo = "import os; [os.write(3, os.read(3, 200000)) for _ in range(3)]";
    let mut command = vm.under_bash(r#"exec 3<&0 < /dev/null; "$@""#, &["python3", "-c", echo]);
    command.stdin(OwnedFd::from(theirs));
    output_of(command).success();
    let mut buffer = vec![0; 200_000];
    assert_eq!(messages.map(|_| ours.recv(&mut buffer).unwrap()), messages.map(<[u8]>::len));
}

/// Each of `a`, `b` and `c` ends only once all three have started.
const THREE_AT_ONCE: &str = "all: a b c
a b c:
	@touch $@.began; until test -e a.began -a -e b.began -a -e c.began; do sleep 0.1; done
";

/// make itself complains at the end if it has more or fewer tokens than it began with.
#[test]
fn an_outer_make_shares_its_jobs_and_gets_them_all_back() {
    let vm = Vm::new();
    vm.write("inner.mk", THREE_AT_ONCE);
    vm.write(
        "hold.py",
        "import os, re, select, time
pipe = re.findall(r'auth=(?:fifo:)?([^ ,]+)', os.environ['MAKEFLAGS'])[-1]
reader = int(pipe) if pipe.isdigit() else os.open(pipe, os.O_RDONLY)
for _ in 1, 2:
    select.select([reader], [], [])
    os.read(reader, 1)
os.system('echo o > /proc/sysrq-trigger')
time.sleep(100)",
    );
    // A guest that wants no token must leave both to `x` and `y`.
    vm.write(
        "Makefile",
        "all: dies
dies: shares
	+@$(RUN) python3 hold.py 2> /dev/null; echo $$?
shares: idle x y
	+@$(RUN) make -s -f inner.mk
idle:
	+@$(RUN) sh -c 'touch up; until test -e x.began -a -e y.began; do sleep 0.1; done'
x y: booted
	@touch $@.began; until test -e x.began -a -e y.began; do sleep 0.1; done
booted:
	@until test -e up; do sleep 0.1; done; sleep 0.5
",
    );
    let script = r#"unset MAKEFLAGS MAKELEVEL; timeout 300 make -j3 RUN="$*""#;
    let output = output_of(vm.under_bash(script, &["env"]));
    assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("123\n", ""));
}

/// As make 4.4 sets it up.
#[test]
fn a_jobserver_may_be_a_named_fifo() {
    let vm = Vm::new();
    let script = r#"mkfifo jobs; exec 3<> jobs; echo -n ab >&3
        MAKEFLAGS="-j3 --jobserver-auth=fifo:$PWD/jobs" "$@" 3>&-
        echo >&3; read -u 3 left; echo $left"#;
    let take = "exec 3<> jobs; read -u 3 -N 2 tokens; echo $tokens; echo -n ${tokens}forged >&3; sleep 0.2";
    let printed = output_of(vm.under_bash(script, &["bash", "-c", take])).success();
    let sorted =
        |line: &str| line.bytes().collect::<std::collections::BinaryHeap<_>>().into_sorted_vec();
    assert_eq!(printed.lines().map(sorted).collect::<Vec<_>>(), [b"ab", b"ab"], "{printed}");
}
