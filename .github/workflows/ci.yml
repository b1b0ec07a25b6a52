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

env:
  # Optional: a page of CPU wheels of torch. The default wheel brings several GB of CUDA libraries that a runner cannot use.
  PIP_FIND_LINKS: ${{ vars.TORCH_WHEELS }}

jobs:
  # The parts of .ci/run, side by side.
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        part: [lint demo docs, test, test-heavy, test-oldest, gpu-compile ARGS=--sample]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run ${{ matrix.part }}

  installs:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # pip clones this checkout
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make check-installs
