#!/bin/sh
# The same binary under the newest libfabric.
exec "$WEFT_SOURCE/test/clients/pingpong.sh" conda
