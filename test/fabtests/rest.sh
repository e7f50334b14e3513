#!/bin/sh
# The lists that would take hours under emulation, and the programs that are in no list.
exec "$WEFT_SOURCE/test/fabtests/run" standard regression threaded multinode extra ubertest
