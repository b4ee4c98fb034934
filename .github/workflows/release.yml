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
          - { machine: x86_64, runner: ubuntu-24.04, nvidia: x86_64 }
          - { machine: aarch64, runner: ubuntu-24.04-arm, nvidia: sbsa }
    runs-on: ${{ matrix.runner }}
    # The C library of torch's own wheels.
    container: quay.io/pypa/manylinux_2_28_${{ matrix.machine }}
    timeout-minutes: 45
    env:
      PIP_NO_CACHE_DIR: "1"
      CUDA_HOME: /usr/local/cuda-12.8
    steps:
      - uses: actions/checkout@v4
      # What CUDA 12 builds runs on 12.x drivers and on later ones. 12.8 is the first for sm_120.
      - name: Install CUDA 12's compiler
        run: |
          curl -fsSL -o /etc/yum.repos.d/cuda.repo \
            https://developer.download.nvidia.com/compute/cuda/repos/rhel8/${{ matrix.nvidia }}/cuda-rhel8.repo
          dnf install -y cuda-nvcc-12-8 cuda-cudart-devel-12-8 cuda-cccl-12-8
      - run: make wheel PYTHON=/opt/python/cp310-cp310/bin/python
      - name: Check that the build did not pass over that compiler
        run: grep -q "$CUDA_HOME/bin/nvcc" build/ninja/cuda-*/build.ninja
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
