name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    # .ci/install wants root on Debian, and the Ascend compiler wants Python 3.11.
    container:
      image: python:3.11-bookworm
      # Some tests orphan processes, which something has to reap. Ray and Chromium share memory.
      options: --init --shm-size 2g
    # A change to the judge adds twenty self-test seeds for every op.
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      # Each entry is named by a hash of all that it was built from, so an old cache is never wrong.
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/hwbench/compiler
            ~/.cache/hwbench/hip
            ~/.cache/hwbench/nvrtc
          key: compilers-${{ github.sha }}
          restore-keys: compilers-
      - run: .ci/run
