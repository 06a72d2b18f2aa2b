#!/usr/bin/env bash
# Usage: unpack-packages.sh NAME PACKAGE...
# Unpacks Debian packages into build/NAME. Installing them would start services, or change the boot.
set -euo pipefail
folder="$(dirname "$0")/../build/$1"
shift
[ ! -e "$folder/unpacked" ] && command -v apt-get > /dev/null || exit 0

mkdir -p "$folder"
cd "$folder"
if ! apt-get download -qq "$@" 2> /dev/null; then
  as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  apt-get download -qq "$@"
fi
for package in *.deb; do
  dpkg --extract "$package" .
  rm "$package"
done
touch unpacked
