#!/usr/bin/env bash
# arm_root.sh FOLDER PYTHON: unpacks Debian's Python and the oldest supported torch, both for
# aarch64, into the folder. Nothing is installed on this machine.
set -euo pipefail
mkdir -p "$1"/apt/{lists,archives}/partial
cd "$1"
touch apt/status
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
  -o APT::Sandbox::User="$(id -un)" -o Dir::Cache="$PWD/apt" -o Dir::State="$PWD/apt"
  -o Dir::State::status="$PWD/apt/status")
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
for package in apt/archives/*.deb; do dpkg-deb --extract "$package" .; done

# Without --no-deps, pip would add the CUDA libraries that torch asks for on this machine.
"$2" -m pip install -q --target site --no-deps --no-compile --only-binary :all: \
  --platform manylinux_2_28_aarch64 --python-version "$(readlink usr/bin/python3 | tr -d a-z)" \
  torch==2.10.0 typing-extensions sympy "mpmath<1.4"
touch ready
