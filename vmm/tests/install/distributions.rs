//! A user without root gets a trace on each distribution: in real roots of Debian's, and in imitations of
//! the others, which are made of those.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use images::Cache;
use tempfile::TempDir;

use crate::common::{Output, PTVMM, packaged, release_of, tools};
use crate::tracing::on_host;

/// What `make run` does.
const TRACE: &str = "ptvmm run --timeout 300 --overlay /tmp -- \
    sh -c 'uname -r; cd /tmp && perf record -e intel_pt//u -- ls / && perf script --call-trace | head -n 30'";

/// What the README asks for besides Rust, and what only a minimal root lacks.
const TEST_NEEDS: [&str; 6] = ["g++", "gcc", "libc6-dev", "make", "mount", "python3"];

/// A root trusts the servers that this host does.
const CERTIFICATES: &str = "/etc/ssl/certs/ca-certificates.crt";

struct Root(TempDir);

impl Root {
    fn debian(suite: &str, packages: &[&str]) -> Self {
        let tools = Cache::for_user().unwrap().packages(&["mmdebstrap"]).unwrap();
        let root = Self(TempDir::with_prefix("ptvmm-test-").unwrap());
        let mut make = Command::new("perl");
        make.arg(tools.path("usr/bin/mmdebstrap")).args(["--quiet", "--variant=apt"]);
        // A mirror may lag behind sid.
        make.arg("--aptopt=Acquire::Check-Valid-Until false");
        make.args(packages.iter().map(|it| format!("--include={it}")));
        on_host(make.arg(suite).arg(root.0.path().join("root.tar")));
        root.change(
            "mkdir root; tar -xf root.tar -C root --no-same-owner --exclude=./dev/*; rm root.tar",
        );
        root.change(&format!("mkdir root/home/user; cp '{PTVMM}' root/usr/bin"));
        root
    }

    /// Runs a script on this host, beside the root. `$release` is this host's kernel's.
    fn change(&self, script: &str) {
        let script = format!("release=$(uname -r); {script}");
        on_host(Command::new("sh").args(["-ec", &script]).current_dir(self.0.path()));
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("root").join(name)
    }

    fn run(&self, script: &str) -> Output {
        self.run_with(&[], script)
    }

    /// It also sees the `shared` directories of this host, each at the path that is given with it.
    fn run_with(&self, shared: &[(&Path, &str)], script: &str) -> Output {
        let mut bwrap = self.bwrap();
        for (directory, path) in shared {
            bwrap.arg("--ro-bind").arg(directory).arg(path);
        }
        bwrap.args(["--chdir", "/home/user", "sh", "-ec", script]).output().unwrap().into()
    }

    fn bwrap(&self) -> Command {
        let mut bwrap = tools(&["bubblewrap"]).command("bwrap");
        bwrap.args(["--unshare-user", "--uid", "1000", "--gid", "1000", "--cap-drop", "ALL"]);
        bwrap.arg("--bind").arg(self.path("")).args(["/", "--dev", "/dev"]);
        bwrap.args(["--bind", "/proc", "/proc", "--ro-bind", "/sys", "/sys", "--clearenv"]);
        bwrap.args(["--setenv", "HOME", "/home/user", "--setenv", "PATH", "/usr/bin"]);
        bwrap.stdin(Stdio::null());
        bwrap
    }

    /// Twice: the second time, neither apt nor curl may be started.
    #[track_caller]
    fn assert_traces_on(&self, series: &str) {
        for round in 0..2 {
            let stdout = self.run(TRACE).success();
            assert!(stdout.starts_with(series), "{stdout}");
            assert!(stdout.contains("ld-linux-x86-64.so"), "{stdout}");
            assert!(!self.path("home/user/apt-ran").exists());
            for tool in
                ["usr/bin/apt-get", "usr/bin/apt-cache", "usr/bin/curl"].map(|it| self.path(it))
            {
                if round == 0 && tool.exists() {
                    fs::write(&tool, "#!/bin/sh\ntouch /home/user/apt-ran; exit 1\n").unwrap();
                }
            }
        }
    }

    /// Builds the last commit there, with this host's Rust and its crates.
    #[track_caller]
    fn assert_make_run_works(&self) {
        let toolchain = on_host(Command::new("rustc").args(["--print", "sysroot"]));
        let cargo_home = super::cargo_home();
        let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().display();
        self.change(&format!(
            "rm root/usr/bin/ptvmm; git -C '{checkout}' archive HEAD | tar -x -C root/home/user"
        ));
        let shared = [(Path::new(toolchain.trim()), "/opt/rust"), (&cargo_home, "/opt/cargo")];
        let script =
            "PATH=/opt/rust/bin:$PATH CARGO_HOME=/opt/cargo CARGO_NET_OFFLINE=true make run";
        let stdout = self.run_with(&shared, script).success();
        assert!(stdout.contains("ld-linux-x86-64.so"), "{stdout}");
    }

    /// Runs this program's default tests there, as built here, with an empty cache.
    #[track_caller]
    fn assert_tests_pass(&self) {
        let (checkout, tests) =
            (Path::new(env!("CARGO_MANIFEST_DIR")), std::env::current_exe().unwrap());
        let scratch = TempDir::new().unwrap();
        let mut bwrap = self.bwrap();
        for directory in [checkout.parent().unwrap(), Path::new(PTVMM).parent().unwrap()] {
            bwrap.arg("--ro-bind").args([directory, directory]);
        }
        let traces = checkout.join("../../shared/traces");
        bwrap.arg("--ro-bind-try").args([&traces, &traces]);
        bwrap.args(["--dev-bind", "/dev/net/tun", "/dev/net/tun"]);
        bwrap.arg("--bind").arg(scratch.path()).arg(env!("CARGO_TARGET_TMPDIR"));
        for name in ["PTVMM_TEST_SEED", "RUST_TEST_THREADS"] {
            std::env::var(name).iter().for_each(|value| _ = bwrap.args(["--setenv", name, value]));
        }
        let output = bwrap.arg("--chdir").args([checkout, &tests]).output().unwrap();
        assert!(
            Output::from(output)
                .success()
                .contains("test exact::with_the_default_settings::on_6_1 ... ok")
        );
    }

    /// Gives it Linux 6.1 as if this host ran that, with the image beside the modules.
    fn install_kernel(&self) {
        let kernel = packaged("6.1");
        let (image, name) = (kernel.original().display(), release_of(&kernel));
        let package = kernel.original().ancestors().nth(2).unwrap().display();
        self.change(&format!(
            "mkdir -p root/usr/lib/modules; cp -R '{package}/lib/modules/{name}' root/usr/lib/modules/$release
             cp '{image}' root/usr/lib/modules/$release/vmlinuz; ln -s $release root/usr/lib/modules/{name}"
        ));
    }

    /// Its only source is an archive of its own, with the packages that `fill` puts into `packages/`.
    /// As on Ubuntu, Debian's keys are not installed, perf is a script, and only root can read the kernel.
    fn ubuntu(fill: &str) -> Self {
        let root = Self::debian("bookworm", &[]);
        root.install_kernel();
        root.change(&format!(
            r#"echo ID=ubuntu >root/usr/lib/os-release
            printf '#!/bin/sh\nexit 2\n' >root/usr/bin/perf; chmod +x root/usr/bin/perf
            mv root/usr/lib/modules/$release/vmlinuz root/boot/vmlinuz-$release
            mkdir -p packages/linux-image-generic root/archive; {fill}
            rm -rf root/usr/share/keyrings/* root/etc/apt/trusted.gpg.d/* root/etc/apt/sources.list.d/*
            for name in $(ls packages); do
                mkdir packages/$name/DEBIAN
                printf 'Package: %s\nVersion: 1\nArchitecture: all\n' $name >packages/$name/DEBIAN/control
                dpkg-deb --nocheck -Znone --build packages/$name root/archive/$name.deb
                cat packages/$name/DEBIAN/control - >>root/archive/Packages <<END
Filename: $name.deb
Size: $(stat -c %s root/archive/$name.deb)
SHA256: $(sha256sum <root/archive/$name.deb | cut -c -64)

END
            done
            echo 'deb [trusted=yes] file:/archive ./' >root/etc/apt/sources.list"#
        ));
        let boot = root.path("boot").read_dir().unwrap().map(|it| it.unwrap().path());
        boot.for_each(|it| fs::set_permissions(it, fs::Permissions::from_mode(0o0)).unwrap());
        root
    }

    fn without_apt(id: &str, packages: &[&str]) -> Self {
        let root = Self::debian("bookworm", packages);
        root.change(&format!(
            "echo ID={id} >root/usr/lib/os-release; rm root/usr/bin/apt* root/usr/bin/dpkg*
            if [ -e root/usr/bin/curl ]; then cp -L {CERTIFICATES} root{CERTIFICATES}; fi"
        ));
        root
    }
}

#[test]
#[ignore = "slow: make test-all"]
fn debian_12() {
    Root::debian("bookworm", &[]).assert_traces_on("6.12.");
}

#[test]
#[ignore = "slow: make test-all"]
fn debian_13() {
    let root = Root::debian("trixie", &[]);
    // Its own sources have no 6.1.
    assert!(root.run("ptvmm image build").success().contains("/kernel/6.1."));
    root.assert_traces_on("6.12.");
}

#[test]
#[ignore = "slow: make test-all"]
fn debian_sid() {
    Root::debian("sid", &[]).assert_traces_on("6.12.");
}

#[test]
#[ignore = "slow: make test-all"]
fn make_run_builds_and_traces_on_debian_13() {
    Root::debian("trixie", &["gcc", "libc6-dev", "make"]).assert_make_run_works();
}

#[test]
#[ignore = "slow: make test-all"]
fn the_tests_pass_on_debian_13() {
    Root::debian("trixie", &TEST_NEEDS).assert_tests_pass();
}

#[test]
#[ignore = "slow: make test-all"]
fn the_tests_pass_on_debian_sid() {
    Root::debian("sid", &TEST_NEEDS).assert_tests_pass();
}

#[test]
#[ignore = "slow: make test-all"]
fn the_tests_pass_without_apt() {
    let packages = [&TEST_NEEDS[..], &["curl", "ca-certificates"]].concat();
    Root::without_apt("fedora", &packages).assert_tests_pass();
}

#[test]
#[ignore = "slow: make test-all"]
fn fedora_and_arch_get_debians_kernel_and_perf_with_curl() {
    Root::without_apt("arch", &["curl", "ca-certificates"]).assert_traces_on("6.12.");
}

#[test]
#[ignore = "slow: make test-all"]
fn ubuntu_gets_debians_kernel_and_perf() {
    let keys = "mkdir -p packages/debian-archive-keyring/usr/share
        cp -RL root/usr/share/keyrings packages/debian-archive-keyring/usr/share";
    let root = Root::ubuntu(keys);
    let table = root.run("ptvmm test perf::pipe").success();
    assert!(table.contains("1 passed"), "{table}");
    root.assert_traces_on("6.12.");
}

#[test]
#[ignore = "slow: make test-all"]
fn ubuntu_without_debians_keys_gets_its_own_kernel_or_the_cure() {
    let root = Root::ubuntu(
        "mkdir -p packages/linux-image-$release/boot; cp root/boot/* packages/linux-image-$release/boot",
    );
    let packages = root.path("archive/Packages");
    let whole = fs::read_to_string(&packages).unwrap();
    fs::write(
        &packages,
        whole.split_inclusive("\n\n").find(|it| it.contains("-generic\n")).unwrap(),
    )
    .unwrap();
    let refusal = root.run("ptvmm run true").expect_status(125).stderr;
    assert!(refusal.contains("`sudo chmod a+r /boot/vmlinuz-"), "{refusal}");

    fs::write(&packages, whole).unwrap();
    for round in 0..2 {
        let output = root.run("ptvmm run --timeout 300 uname -r").expect_status(0);
        assert!(output.stdout.starts_with("6.1."), "{output:?}");
        assert!(
            output.stderr.contains("`sudo apt install linux-tools-generic`"),
            "{round}: {output:?}"
        );
        assert!(!root.path("home/user/apt-ran").exists());
        fs::write(root.path("usr/bin/apt-get"), "#!/bin/sh\ntouch /home/user/apt-ran; exit 1\n")
            .unwrap();
        fs::copy(root.path("usr/bin/apt-get"), root.path("usr/bin/apt-cache")).unwrap();
    }
}

#[test]
#[ignore = "slow: make test-all"]
fn without_curl_they_get_their_own_kernel_or_the_cure() {
    for (id, cure, compress) in [
        ("fedora", "`sudo dnf install kernel-core kernel-modules`", "xz -0 --check=crc32"),
        ("arch", "`sudo pacman -S linux`", "zstd -q --rm"),
    ] {
        let root = Root::without_apt(id, &["linux-perf", "kmod", "xz-utils", "zstd"]);
        let refusal = root.run("ptvmm run true").expect_status(125).stderr;
        assert!(refusal.contains(cure), "{refusal}");
        root.install_kernel();
        root.run(&format!("find /usr/lib/modules -name '*.ko' -exec {compress} {{}} +")).success();
        root.assert_traces_on("6.1.");
        root.change("echo CONFIG_64BIT=y >root/usr/lib/modules/$release/config");
        let refusal = root.run("ptvmm run true").expect_status(125).stderr;
        assert!(refusal.contains("CONFIG_VIRTIO_FS") && refusal.contains(cure), "{refusal}");
    }
}

/// As on Fedora. Nothing is optimised, since only the linking is in question.
#[test]
#[ignore = "slow: make test-all"]
fn ptvmm_builds_and_runs_without_a_static_c_library() {
    const SCRIPT: &str = r#"printf '#!/bin/sh\ncase "$*" in *=libc.a) echo libc.a;; *-static*) exit 1;; *) exec %s "$@";; esac\n' \
            "$(command -v cc)" >cc
        chmod +x cc
        PATH=$PWD:$PATH cargo build --quiet --locked --package ptvmm --manifest-path "$0/../Cargo.toml" \
            --target-dir target --config profile.dev.opt-level=0 --config profile.dev.debug=false
        target/debug/ptvmm run --accel soft --timeout 900 -- echo ran
        target/debug/ptvmm test --accel soft --timeout 900 flow::exact"#;
    let (scratch, mut shell) = (TempDir::new().unwrap(), Command::new("sh"));
    let stdout =
        on_host(shell.args(["-ec", SCRIPT, env!("CARGO_MANIFEST_DIR")]).current_dir(&scratch));
    assert!(stdout.starts_with("ran\n") && stdout.contains("1 passed"), "{stdout}");
}
