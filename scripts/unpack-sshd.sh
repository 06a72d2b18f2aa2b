#!/usr/bin/env bash
# Unpacks an sshd for the tests, if there is none. Installing the package would start a service.
set -euo pipefail
cd "$(dirname "$0")/.."
[ ! -x /usr/sbin/sshd ] && [ ! -x build/sshd/usr/sbin/sshd ] && command -v apt-get > /dev/null || exit 0

mkdir -p build/sshd
cd build/sshd
if ! apt-get download -qq openssh-server 2> /dev/null; then
  $([ "$(id -u)" = 0 ] || echo sudo) apt-get update -qq
  apt-get download -qq openssh-server
fi
dpkg --extract openssh-server_*.deb .
