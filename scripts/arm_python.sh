#!/usr/bin/env bash
# Unpacks Debian's arm64 Python and the aarch64 wheels that Ranvier needs into build/arm-python,
# for the tests to run under qemu-aarch64. Nothing outside that folder changes.
set -euo pipefail
cd "$(dirname "$0")/.."

root=$PWD/build/arm-python
if cmp --silent scripts/arm_python.sh "$root/made-by" && cmp --silent pyproject.toml "$root/made-for"; then
  exit
fi
rm -rf "$root"
mkdir -p "$root"/apt/{lists,archives}/partial
touch "$root/apt/status"

# With lists of its own and nothing installed, apt fetches every dependency for the other processor.
apt=(
  apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "APT::Sandbox::User=$(id -un)"
  -o "Dir::State::Lists=$root/apt/lists" -o "Dir::State::status=$root/apt/status"
  -o "Dir::Cache=$root/apt" -o Debug::NoLocking=true
)
"${apt[@]}" update
"${apt[@]}" install --download-only --yes --no-install-recommends python3.11 libstdc++6
for package in "$root"/apt/archives/*.deb; do
  dpkg-deb --extract "$package" "$root"
done
rm -r "$root/apt"

mapfile -t requirements < <(sed -nE 's/^ +"((flatbuffers|llvmlite|numpy|platformdirs)[<>].*)",$/\1/p' pyproject.toml)
python3 -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --no-compile \
  --target "$root/wheels" --only-binary :all: --python-version 3.11 \
  --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "${requirements[@]}"

cp scripts/arm_python.sh "$root/made-by"
cp pyproject.toml "$root/made-for"
