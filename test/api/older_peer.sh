#!/bin/bash
# Usage: older_peer.sh [GLOB]
# Builds the first release's provider from the project's history, and runs the cases of older_peer.
set -euo pipefail
source "$WEFT_SOURCE/test/cache.sh"

commit=0a26cfa91e3ec30a0e6fb3c13bb4e47b4b467f53
directory=$cache/provider-${commit:0:7}-$(uname -m)

skip() {
  echo "$1"
  exit 77
}

# It keeps only the library. The subshell has none of the calling make's settings, nor softnic.
build_provider() (
  unset MAKEFLAGS MFLAGS MAKELEVEL LD_PRELOAD
  mkdir -p "$directory/source" && cd "$directory/source" &&
    git -C "$WEFT_SOURCE" archive "$commit" | tar -x &&
    ./autogen.sh && ./configure --disable-dependency-tracking CFLAGS=-O1 CXXFLAGS=-O1 &&
    make -j"$(nproc)" prov/libweft-fi.la &&
    cp prov/.libs/libweft-fi.so .. && cd .. && rm -rf source
)

command -v git >/dev/null || skip "needs git, to build commit ${commit:0:7}"
# A tarball may have been unpacked inside a clone, whose history is not its own.
if [[ ! -e $WEFT_SOURCE/.git ]] || ! git -C "$WEFT_SOURCE" cat-file -e "$commit" 2>/dev/null; then
  skip "needs commit ${commit:0:7} in the project's git history, which a tarball or a shallow clone lacks"
fi
if ! log=$(cached "$directory" build_provider 2>&1); then
  tail -n 40 <<<"$log"
  echo "commit ${commit:0:7} can't be built"
  exit 1
fi
WEFT_OLDER_PROVIDER_PATH=$directory exec "$WEFT_BUILD/test/api/older_peer" "$@"
