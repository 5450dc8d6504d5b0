# Nothing here needs root or installs anything. Kernels and tools go into ptvmm's cache directory.

CARGO ?= cargo
PTVMM = $(CARGO) run --quiet --locked --release --package ptvmm --

.PHONY: build run test bench
.NOTPARALLEL:

build:
	$(CARGO) build --locked --release --package ptvmm

# Traces ls with the guest's own perf, and shows the first calls. perf.data stays in the guest.
run: build
	$(PTVMM) run -- sh -c 'cd /tmp && perf record -e intel_pt//u -- ls / && perf script --call-trace | head -n 30'

test:
	$(CARGO) test --locked --workspace --no-fail-fast

# `make bench ONLY="gzip ptvmm"` runs only the named rows and columns; ROUNDS=1 is quicker.
bench:
	$(CARGO) bench --locked --package ptvmm --bench speed -- $(if $(ROUNDS),--rounds $(ROUNDS)) $(ONLY)
