TESTS += test/tools/driver.sh test/tools/weft-run.sh
GUEST_TESTS += test/tools/weft-run.sh
LONG_TESTS += test/tools/vm.sh
EXTRA_DIST += test/tools/driver.sh test/tools/vm.sh test/tools/weft-run.sh
