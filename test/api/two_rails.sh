#!/bin/bash
# Usage: two_rails.sh [GLOB]
# Runs the cases of two_rails in two guests that are linked twice.
exec "$WEFT_SOURCE/test/vm/pair-test" --two-rails test/api/two_rails "$@"
