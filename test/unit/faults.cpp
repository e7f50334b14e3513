// Whatever the device or rdma_cm reports becomes a code, a prov_errno and a sentence.
#include "verbs/faults.hpp"

#include <cstdio>

#include "base/log.hpp"

extern "C" {
#include "../api/support.h"
}

using weft::Error;
using weft::Text;
using namespace weft::verbs;

namespace {

/// Checks the sentence that fi_cq_strerror and fi_eq_strerror make from an error entry.
void assert_explained(Error error, const char* detail) {
  assert_true(static_cast<bool>(error));
  assert_true(error.fi_errno() > 0 && error.fi_errno() != FI_EAGAIN);
  const fi_weft_error_data data = {error.detail()};
  const Text sentence = weft::explain(error.code(), &data);
  assert_string_equal(sentence.c_str(), error.sentence().c_str());
  assert_null(strstr(sentence.c_str(), "not an error code"));
  if (strstr(sentence.c_str(), detail) == nullptr)
    FAIL("\"%s\" lacks %s", sentence.c_str(), detail);
}

void assert_codes(Error error, fi_weft_error code, int fi_errno) {
  assert_int_equal(error.code(), code);
  assert_int_equal(error.fi_errno(), fi_errno);
}

Error of_status(int status) {
  return completion_error({.status = static_cast<ibv_wc_status>(status), .vendor_err = 0xf9000081});
}

// The enumerations all have room for this many, so the loops also cover values still to come.
constexpr int kStatuses = 32;
constexpr int kCmEvents = 16;
constexpr int kDeviceEvents = 32;

}  // namespace

TEST(every_failed_completion_keeps_its_vendor_code) {
  assert_false(static_cast<bool>(of_status(IBV_WC_SUCCESS)));
  for (int status = 1; status < kStatuses; ++status) {
    assert_explained(of_status(status), "vendor code 0xf9000081");
    assert_true(of_status(status).kind() == Error::Kind::kCompletion);
  }
  assert_codes(of_status(IBV_WC_WR_FLUSH_ERR), FI_WEFT_E_FLUSHED, FI_ECANCELED);
  assert_codes(of_status(IBV_WC_REM_ACCESS_ERR), FI_WEFT_E_REMOTE_ACCESS, FI_EACCES);
  assert_codes(of_status(IBV_WC_RETRY_EXC_ERR), FI_WEFT_E_RETRIES_EXCEEDED, FI_ETIMEDOUT);
  assert_codes(of_status(IBV_WC_RNR_RETRY_EXC_ERR), FI_WEFT_E_RNR_RETRIES_EXCEEDED, FI_ENORX);
}

TEST(every_cm_event_keeps_its_status) {
  for (int event = 0; event < kCmEvents; ++event) {
    assert_explained(cm_error(static_cast<rdma_cm_event_type>(event), -ETIMEDOUT),
                     Text::format("status %d", -ETIMEDOUT).c_str());
  }
  assert_codes(cm_error(RDMA_CM_EVENT_ADDR_ERROR, 0), FI_WEFT_E_ADDRESS_UNRESOLVED,
               FI_EHOSTUNREACH);
  assert_codes(cm_error(RDMA_CM_EVENT_DEVICE_REMOVAL, 0), FI_WEFT_E_DEVICE_REMOVED, FI_ENODEV);
}

TEST(every_reject_reason_is_a_connection_error_that_keeps_the_reason) {
  constexpr int kByApplication = 28;
  for (int reason = 1; reason <= UINT8_MAX; ++reason) {
    const Error error = cm_error(RDMA_CM_EVENT_REJECTED, reason);
    assert_in_range(error.code(), FI_WEFT_E_NO_LISTENER, FI_WEFT_E_REJECTED_OTHER);
    assert_explained(error, reason == kByApplication ? "the peer rejected the connection"
                                                     : Text::format("status %d", reason).c_str());
  }
  assert_codes(cm_error(RDMA_CM_EVENT_REJECTED, 8), FI_WEFT_E_NO_LISTENER, FI_ECONNREFUSED);
  assert_codes(cm_error(RDMA_CM_EVENT_REJECTED, kByApplication), FI_WEFT_E_REJECTED,
               FI_ECONNREFUSED);
}

TEST(every_device_event_keeps_its_number) {
  assert_codes(device_error(IBV_EVENT_CQ_ERR), FI_WEFT_E_CQ_OVERRUN, FI_EOVERRUN);
  assert_explained(device_error(IBV_EVENT_CQ_ERR), "overran");
  for (int event = 1; event < kDeviceEvents; ++event) {
    const Error error = device_error(static_cast<ibv_event_type>(event));
    assert_explained(error, Text::format("status %d", event).c_str());
    assert_true(event > IBV_EVENT_WQ_FATAL || error.code() != FI_WEFT_E_DEVICE_EVENT);
  }
  assert_codes(device_error(IBV_EVENT_PORT_ERR), FI_WEFT_E_PORT_DOWN, FI_ENETDOWN);
}

TEST(a_failed_call_is_named_with_its_errno_and_never_asks_for_a_retry) {
  assert_explained(Error(FI_WEFT_E_BIND_ADDRESS, EADDRINUSE), "rdma_bind_addr failed: Address");
  assert_int_equal(Error(FI_WEFT_E_BIND_ADDRESS, EADDRINUSE).fi_errno(), FI_EADDRINUSE);
  assert_explained(Error(FI_WEFT_E_THREAD, EAGAIN), "pthread_create");
  assert_explained(Error(FI_WEFT_E_CREATE_QP, 0), "rdma_create_qp");
}

TEST(every_code_in_the_public_header_has_a_sentence) {
  FILE* header =
      fopen(Text::format("%s/include/rdma/fi_ext_weft.h", getenv("WEFT_SOURCE")).c_str(), "r");
  assert_non_null(header);
  size_t codes = 0;
  for (char line[256]; fgets(line, sizeof line, header) != nullptr;) {
    int code = 0;
    if (sscanf(line, " FI_WEFT_E_%*s = %d", &code) != 1) continue;
    if (strstr(weft::explain(code, nullptr).c_str(), "not an error code")) FAIL("%s", line);
    ++codes;
  }
  fclose(header);
  assert_true(codes > 80);
  assert_string_equal(weft::explain(-5, nullptr).c_str(), "not an error code of weft");
}

// As that of a long job's statistics is.
TEST(a_line_of_many_hundred_characters_is_logged_whole) {
  int count = 0;
  fi_param* parameters = nullptr;
  assert_ok(fi_getparams(&parameters, &count));  // So that libfabric has started.
  fi_freeparams(parameters);
  capture_log();
  WEFT_INFO("%800s", "its end");
  assert_int_equal(times_logged("its end"), 1);
}
