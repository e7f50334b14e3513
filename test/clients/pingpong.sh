#!/bin/bash
# libfabric's own fi_pingpong, with its data checks on. With the argument "conda" it runs under
# conda-forge's libfabric instead of the system's.
[[ -v WEFT_ISOLATED ]] || WEFT_ISOLATED=1 exec "$WEFT_SOURCE/test/isolated" "$0" "$@"
# shellcheck source=test/tap.sh
source "$WEFT_SOURCE/test/tap.sh"
# shellcheck source=test/pair.sh
source "$WEFT_SOURCE/test/pair.sh"

if ! command -v fi_pingpong >/dev/null; then
  skip fi_pingpong "fi_pingpong is missing (Debian package: libfabric-bin)"
  finish
fi

loads_from() { ldd "$(command -v fi_pingpong)" | grep -F "$1/libfabric.so.1"; }

if [[ ${1-} == conda ]]; then
  prepare "fi_pingpong under conda-forge's libfabric" "$WEFT_SOURCE/test/conda" libfabric
  export LD_LIBRARY_PATH=$prepared/lib
  check "fi_pingpong loads conda-forge's libfabric" loads_from "$prepared/lib"
fi
version=$(fi_info --version | sed -n 's/^libfabric: //p')

for type in msg rdm dgram; do
  check "libfabric $version: $type endpoints carry the data" pingpong weft weft -I 3 -e "$type"
done
check "libfabric $version: tagged messages carry the data" pingpong weft weft -I 3 -e rdm -m tagged
check "libfabric $version: weft serves an upstream verbs client" pingpong weft verbs -I 3 -e msg
check "libfabric $version: upstream verbs serves a weft client" pingpong verbs weft -I 3 -e msg
finish
