LONG_TESTS += test/fabtests/quick.sh test/fabtests/rest.sh
LONG_SHM_TESTS += test/fabtests/quick.sh test/fabtests/rest.sh
LONG_GUEST_TESTS += test/fabtests/quick.sh
EXTRA_DIST += test/fabtests/declined test/fabtests/quick.sh test/fabtests/rest.sh \
  test/fabtests/run test/fabtests/ubertest.test test/fabtests/ubertest-datagrams.test

export WEFT_FABTESTS ?= $(FABTESTS_PREFIX)
IWARP_TESTS += test/fabtests/quick.sh
