#!/bin/bash
# An Open MPI job between two guests that are linked twice, whose first link is cut as it runs.
export FI_WEFT_SHM=0
exec "$WEFT_SOURCE/test/vm/pair-test" --two-rails "$WEFT_SOURCE/test/mpi/run" system \
  2:cut,collective,one-sided
