#!/bin/sh
# The lists that run on both devices.
exec "$WEFT_SOURCE/test/fabtests/run" quick
