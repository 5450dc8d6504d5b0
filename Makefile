# Nothing here needs root or installs anything. Kernels and tools go into ptvmm's cache directory.

CARGO ?= cargo
# Not `cargo run`: without the plugin, Cargo picks other features and builds everything again.
PTVMM = "$${CARGO_TARGET_DIR:-target}/release/ptvmm"

.PHONY: build run test test-all bench dist fuzz lab
.NOTPARALLEL:

build:
	$(CARGO) build --locked --release --package ptvmm --package ptvmm-qemu

# Traces ls with the guest's own perf, and shows the first calls. perf.data stays in the guest.
run: build
	$(PTVMM) run --overlay /tmp -- sh -c 'cd /tmp && perf record -e intel_pt//u -- ls / && perf script --call-trace | head -n 30'

# Guests sleep and tests wait for shared ones, so one test more than there are cores keeps them all busy.
export RUST_TEST_THREADS ?= $(shell expr $$(nproc) + 1)

# Guests inherit the environment, and each of their programs would search Cargo's directories for libraries.
# Tests run make too, and Linux's makefiles put their output elsewhere if they seem to be a sub-make.
NOT_FOR_TESTS = LD_LIBRARY_PATH MAKEFLAGS MAKELEVEL MAKEOVERRIDES MFLAGS ONLY SKIP
test test-all bench: export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER = env $(NOT_FOR_TESTS:%=-u %)

test:
	$(CARGO) test --locked --workspace --no-fail-fast

# Also the slow tests: KVM in the lab, every profile, and a kernel built from source.
# `make test-all ONLY="kvm:: nested::"` runs the tests with such names, and SKIP leaves some out.
test-all:
	$(CARGO) test --locked --workspace --no-fail-fast -- --include-ignored $(SKIP:%=--skip %) $(ONLY)

# `make bench ONLY="gzip ptvmm"` runs only the named rows and columns; ROUNDS=1 is quicker.
# BASELINE=PATH compares the workloads with another ptvmm's.
bench:
	$(CARGO) bench --locked --package ptvmm --bench speed -- $(if $(ROUNDS),--rounds $(ROUNDS)) \
		$(if $(BASELINE),--baseline '$(abspath $(BASELINE))') $(ONLY)

# A tarball, a .deb and an OCI image, in target/dist.
dist:
	tools/dist/build.sh

# Needs cargo-fuzz and a C++ compiler. `make fuzz ONLY=api EACH=60` runs one target for a minute.
EACH ?= 600
fuzz:
	tools/fuzz/run.sh $(EACH) $(ONLY)

# `make lab CMD='ptvmm run -- ls /'` runs a shell command beside a real /dev/kvm; LAB_FLAGS go to tools/lab/run.sh.
# The command travels in the environment, so that make leaves its quotes and dollars alone.
unexport CMD
lab: export LAB_COMMAND = $(value CMD)
lab: build
	@test -n "$$LAB_COMMAND" || { echo "usage: make lab CMD='...' [LAB_FLAGS='...']" >&2; exit 2; }
	@PTVMM=$(PTVMM) tools/lab/run.sh $(LAB_FLAGS) -- sh -c "$$LAB_COMMAND"
