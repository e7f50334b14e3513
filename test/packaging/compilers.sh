#!/bin/bash
# weft builds with Clang and for other processors, and its wire format is the same on all.
# shellcheck source=test/packaging/common.sh
source "$WEFT_SOURCE/test/packaging/common.sh"
# shellcheck source=test/cache.sh
source "$WEFT_SOURCE/test/cache.sh"

wire_test=test/unit/wire

configure_in() {
  mkdir "$scratch/$1" && cd "$scratch/$1" && quietly "$WEFT_SOURCE/configure" --enable-werror "${@:2}"
}

# Unpacks another architecture's libraries into a folder, using a package index of its own so that
# the machine's stays as it is. Their headers are the same as this machine's.
fetch_libraries() {
  local architecture=$1 root=$2 package
  local apt=(apt-get -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture"
    -o "Dir::State::Lists=$root/lists" -o "Dir::Cache=$root/lists" -o Dir::State::status=/dev/null)
  mkdir -p "$root/lists/partial" && quietly "${apt[@]}" update &&
    quietly env -C "$root" "${apt[@]}" download lib{fabric,ibverbs,rdmacm}{1,-dev} libcmocka{0,-dev} \
      libnl-3-200 libnl-route-3-200 ibverbs-providers libatomic1 || return
  for package in "$root"/*.deb; do dpkg-deb -x "$package" "$root" || return; done
  rm -rf "$root/lists" "$root"/*.deb
}

# cross_builds DEBIAN-ARCHITECTURE PROCESSOR TARGET...
cross_builds() {
  local root=$cache/cross/$1 host=$2-linux-gnu libraries
  libraries=$root/usr/lib/$host:$root/lib/$host
  cached "$root" fetch_libraries "$1" "$root" &&
    configure_in "$2" --host="$host" PKG_CONFIG=pkg-config \
      LDFLAGS="-L$root/usr/lib/$host -Wl,-rpath-link,$libraries" &&
    quietly make "${@:3}" &&
    "qemu-$2" -L "/usr/$host" -E "LD_LIBRARY_PATH=$libraries" "$wire_test"
}

builds_with_clang() {
  configure_in clang CC=clang-19 CXX=clang++-19 && quietly make build-tests &&
    quietly make check-softnic TESTS="$wire_test test/clients/pingpong.sh test/mpi/system.sh"
}

check_with clang++-19 "built with Clang 19, weft carries fi_pingpong and MPI" builds_with_clang
check_with aarch64-linux-gnu-g++ "weft builds for aarch64, where the wire format's test passes" \
  cross_builds arm64 aarch64 all "$wire_test"
check_with s390x-linux-gnu-g++ "the wire format's test passes on big-endian s390x" \
  cross_builds s390x s390x "$wire_test"
finish
