# Here each target only replays its corpus. test/fuzz/run builds it with libFuzzer.
check_PROGRAMS += test/fuzz/extension test/fuzz/handshake test/fuzz/frame test/fuzz/ring
TESTS += test/fuzz/extension test/fuzz/handshake test/fuzz/frame test/fuzz/ring
LONG_TESTS += test/fuzz/fuzz.sh
EXTRA_DIST += test/fuzz/fuzz.sh test/fuzz/run test/fuzz/handshake.corpus test/fuzz/frame.corpus \
  test/fuzz/ring.corpus test/fuzz/extension.corpus
test_fuzz_extension_SOURCES = test/fuzz/extension.cpp test/fuzz/replay.cpp test/fuzz/target.hpp
test_fuzz_extension_LDADD = prov/libweft.la
test_fuzz_extension_LDFLAGS = $(TEST_LDFLAGS)
test_fuzz_handshake_SOURCES = test/fuzz/handshake.cpp test/fuzz/replay.cpp test/fuzz/target.hpp
test_fuzz_handshake_LDADD = prov/libweft.la
test_fuzz_handshake_LDFLAGS = $(TEST_LDFLAGS)
test_fuzz_frame_SOURCES = test/fuzz/frame.cpp test/fuzz/replay.cpp test/fuzz/target.hpp
test_fuzz_frame_LDADD = prov/libweft.la
test_fuzz_frame_LDFLAGS = $(TEST_LDFLAGS)
test_fuzz_ring_SOURCES = test/fuzz/ring.cpp test/fuzz/replay.cpp test/fuzz/target.hpp
test_fuzz_ring_LDADD = prov/libweft.la
test_fuzz_ring_LDFLAGS = $(TEST_LDFLAGS)
