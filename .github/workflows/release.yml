# Builds the wheels, and keeps them as artifacts of the run. It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { machine: x86_64, runner: ubuntu-24.04 }
          - { machine: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    # The C library of torch's own wheels.
    container: quay.io/pypa/manylinux_2_28_${{ matrix.machine }}
    timeout-minutes: 45
    env:
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - run: make wheel PYTHON=/opt/python/cp310-cp310/bin/python
      - name: Check the wheel, away from the checkout
        run: |
          .venv/bin/pip install --no-deps dist/*.whl
          cd /tmp
          "$GITHUB_WORKSPACE/.venv/bin/fused-ce" | grep "it is built and loads"
          "$GITHUB_WORKSPACE/.venv/bin/fused-ce" check --backend cpu
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.machine }}
          path: dist/*.whl
