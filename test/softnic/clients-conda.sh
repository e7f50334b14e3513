#!/bin/sh
# UCX, and the upstream providers of the newest libfabric.
exec "$WEFT_SOURCE/test/softnic/clients.sh" conda
