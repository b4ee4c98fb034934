name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    # It has no CUDA toolkit, so the build fetches its compiler as it does for most users.
    container: python:3.11-bookworm
    timeout-minutes: 60
    env:
      CPU_TORCH_INDEX: https://download.pytorch.org/whl/cpu
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
