# shellcheck shell=bash
# What the packaging tests share. They start from a user's environment, not from weft-run's.
# shellcheck source=test/tap.sh
source "$WEFT_SOURCE/test/tap.sh"
unset LD_PRELOAD WEFT_DEVICE WEFT_ADDRESS "${!FI_@}" "${!OMPI_MCA_@}"
unset MAKELEVEL MFLAGS NO_SUMMARY # Left by the make that runs this test.
PATH=$PATH:/usr/sbin:/sbin
MAKEFLAGS=-j$(nproc)
export MAKEFLAGS

# These tests are about building, so they don't wait for the optimiser.
export CFLAGS=-O0 CXXFLAGS=-O0

# quietly COMMAND...: shows the end of its output if it fails.
quietly() { "$@" >"$scratch/quiet.log" 2>&1 || { tail -n 40 "$scratch/quiet.log" && return 1; }; }

# check_with PROGRAM BEHAVIOUR COMMAND...: skips the case where PROGRAM is missing.
check_with() {
  if command -v "$1" >/dev/null; then check "${@:2}"; else skip "$2" "$1 is missing"; fi
}
