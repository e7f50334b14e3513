// Preloaded, makes every request on a queue pair move slightly wrong data, to show that weft-perf's
// --check can fail.
#include <dlfcn.h>
#include <rdma/rdma_cma.h>

static int (*real_post_send)(struct ibv_qp*, struct ibv_send_wr*, struct ibv_send_wr**);

static int post_wrongly(struct ibv_qp* qp, struct ibv_send_wr* request,
                        struct ibv_send_wr** refused) {
  if (request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
    ++request->wr.atomic.compare_add;
  } else if (request->num_sge > 0) {
    ++request->sg_list->addr;
  }
  return real_post_send(qp, request, refused);
}

int rdma_create_qp(struct rdma_cm_id* id, struct ibv_pd* pd,
                   struct ibv_qp_init_attr* qp_init_attr) {
  if (real_post_send == NULL) real_post_send = id->verbs->ops.post_send;
  id->verbs->ops.post_send = post_wrongly;
  __typeof__(rdma_create_qp)* next = dlsym(RTLD_NEXT, "rdma_create_qp");
  return next(id, pd, qp_init_attr);
}
