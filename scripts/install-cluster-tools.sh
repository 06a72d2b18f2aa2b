#!/usr/bin/env bash
# Usage: install-cluster-tools.sh cluster|rdma
# Installs what `make test-cluster` or `make test-rdma` needs beyond the other tests.
set -euo pipefail
cd "$(dirname "$0")"

case $1 in
  cluster)
    slurms_libraries=(libdbus-1-3 libhwloc15 libjson-c5 liblua5.1-0 liblz4-1 libmunge2 libnuma1)
    ./install-system-packages.sh docker-compose git mpich openmpi-bin shellcheck tini \
      "${slurms_libraries[@]}"
    ./unpack-packages.sh slurm munge slurm-client slurm-wlm-basic-plugins slurmctld slurmd
    ;;
  rdma)
    ./install-system-packages.sh busybox-static cpio ibverbs-providers kmod qemu-system-x86
    kernel=$(apt-cache depends linux-image-amd64 | sed -n 's/^ *Depends: //p')
    ./unpack-packages.sh kernel "$kernel"
    ;;
esac
