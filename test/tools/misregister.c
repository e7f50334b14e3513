// Preloaded, makes the key of each region that peers may read and write reach one page too far, to
// show that weft-info --test can fail.
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <unistd.h>

struct ibv_mr* ibv_reg_mr_iova2(struct ibv_pd* pd, void* addr, size_t length, uint64_t iova,
                                unsigned access) {
  const unsigned both = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  const size_t shift = (access & both) == both ? getpagesize() : 0;
  __typeof__(ibv_reg_mr_iova2)* next = dlsym(RTLD_NEXT, __func__);
  return next(pd, (char*)addr + shift, length - shift, iova, access);
}
