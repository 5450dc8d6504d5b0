name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    container:
      # The tests fetch their tools from Debian 12.
      image: rust:1.95-bookworm
      # They single-step programs, and passt needs user namespaces.
      options: >-
        --init --cap-add SYS_PTRACE
        --security-opt seccomp=unconfined --security-opt apparmor=unconfined
    steps:
      - uses: actions/checkout@v4
      - name: Trust the checkout, and add the linters
        run: |
          git config --global --add safe.directory "$PWD"
          rustup component add clippy rustfmt
      - uses: actions/cache@v4
        with:
          path: |
            /usr/local/cargo/registry
            target
          key: cargo-${{ hashFiles('Cargo.lock') }}
      - run: .ci/run
