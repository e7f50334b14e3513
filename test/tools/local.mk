TESTS += test/tools/driver.sh test/tools/weft-run.sh
LONG_GUEST_TESTS += test/tools/weft-run.sh
LONG_TESTS += test/tools/vm.sh
EXTRA_DIST += test/tools/driver.sh test/tools/vm.sh test/tools/weft-run.sh

check_PROGRAMS += test/tools/without-userfaultfd
TESTS += test/tools/weft-info.sh
LONG_GUEST_TESTS += test/tools/two-ports.sh
EXTRA_DIST += test/tools/two-ports.sh test/tools/weft-info-checks.sh test/tools/weft-info.sh
