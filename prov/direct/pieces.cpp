#include "direct/pieces.hpp"

#include "object/memory_region.hpp"

namespace weft::direct {

Result<int> describe(const Transfer& transfer, Access access, Pieces& pieces) {
  int count = 0;
  pieces.front() = {};  // irdma reads the first piece even of a request that has none.
  for (size_t i = 0; i < transfer.local.size(); ++i) {
    const auto [base, length] = transfer.local[i];
    if (length == 0) continue;  // To some devices a length of zero means 2 GiB.
    uint32_t key = 0;
    if (access != Access::kInline) {
      if (transfer.descriptors == nullptr || transfer.descriptors[i] == nullptr)
        return invalid("a buffer has no descriptor, and the endpoint's mode is FI_MR_LOCAL");
      const MemoryRegion& region = MemoryRegion::of(transfer.descriptors[i]);
      if (!region.serves(base, length, access == Access::kWrite)) {
        return refuse(FI_EACCES, "the %zu bytes at %p are outside their region or its rights",
                      length, base);
      }
      key = region.local_key();
    }
    // Only a receive can be this long, and no message can fill it.
    const auto usable = static_cast<uint32_t>(std::min<size_t>(length, size_t{1} << 31));
    pieces[count++] = {reinterpret_cast<uintptr_t>(base), usable, key};
  }
  return count;
}

}  // namespace weft::direct
