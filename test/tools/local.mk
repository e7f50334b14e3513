TESTS += test/tools/driver.sh test/tools/weft-run.sh
LONG_GUEST_TESTS += test/tools/weft-run.sh
LONG_TESTS += test/tools/vm.sh
EXTRA_DIST += test/tools/driver.sh test/tools/vm.sh test/tools/weft-run.sh

check_PROGRAMS += test/tools/without-call test/tools/without-userfaultfd
# -rpath makes libtool build a shared object although nothing installs it.
check_LTLIBRARIES += test/tools/misregister.la
test_tools_misregister_la_SOURCES = test/tools/misregister.c
test_tools_misregister_la_LDFLAGS = -module -avoid-version -rpath $(libdir)
TESTS += test/tools/weft-info.sh test/tools/weft-info-rails.sh test/tools/weft-info-shm.sh \
  test/tools/weft-info-traffic.sh
GUEST_TESTS += test/tools/weft-info-traffic.sh
LONG_GUEST_TESTS += test/tools/two-ports.sh
EXTRA_DIST += test/tools/two-ports.sh test/tools/weft-info-checks.sh test/tools/weft-info.sh \
  test/tools/weft-info-rails.sh test/tools/weft-info-shm.sh test/tools/weft-info-traffic.sh
