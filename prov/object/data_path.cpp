#include "object/data_path.hpp"

namespace weft {
namespace {

Failure lacking(const char* what) { return refuse(FI_EOPNOTSUPP, "this endpoint has no %s", what); }

}  // namespace

Result<> DataPath::send(const Transfer& /*transfer*/) { return lacking("transmit side"); }
Result<> DataPath::receive(const Transfer& /*transfer*/) {
  return lacking("receive side of its own");
}
Result<> DataPath::write(const Transfer& /*transfer*/) { return lacking("RMA"); }
Result<> DataPath::read(const Transfer& /*transfer*/) { return lacking("RMA"); }
Result<> DataPath::atomic(const Transfer& /*transfer*/, const AtomicPart& /*part*/) {
  return lacking("atomics");
}
bool DataPath::cancel(void* /*context*/) { return false; }

}  // namespace weft
