#!/bin/bash
# Runs each case of device_loss on Soft-RoCE, in a guest of its own, as it leaves no usable device.
set -uo pipefail

if [[ $(uname -m) != x86_64 ]]; then
  echo "the guests need an x86-64 host"
  exit 77
fi
status=0
for case in 'a_port_*' 'a_device_*'; do
  "$WEFT_SOURCE/test/vm/run" --memory 2048 --timeout 300 \
    "$WEFT_BUILD/util/run/weft-run" test/api/device_loss "$case" || status=1
done
exit "$status"
