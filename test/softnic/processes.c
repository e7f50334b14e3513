/* softnic between processes: sleepers, SIGKILL, fork, and what a process may cost. */
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../seccomp.h"
#include "rig.h"

struct child {
  pid_t pid;
  int from; /* What it tells us. */
};

static int to_parent = -1;

static void tell(const void* bytes, size_t size) {
  assert_int_equal(write(to_parent, bytes, size), size);
}

static void hear(struct child child, void* bytes, size_t size) {
  await_readable(child.from);
  assert_int_equal(read(child.from, bytes, size), size);
}

/* Runs `body` in a new process, on a fresh rig with our options and address. */
static struct child spawn(const struct rig* ours, void (*body)(struct rig*)) {
  need_softnic("tests softnic's own processes");
  int ends[2];
  assert_ok(pipe(ends));
  const pid_t pid = fork();
  if (pid != 0) {
    close(ends[1]);
    return (struct child){pid, ends[0]};
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setenv("CMOCKA_TEST_ABORT", "1", 1); /* Or a failure would go on to the next test. */
  const int caught[] = {SIGSEGV, SIGBUS, SIGSYS};
  for (int i = 0; i < 3; ++i) signal(caught[i], SIG_DFL);
  to_parent = ends[1];
  void* state = NULL;
  open_rig(&state);
  struct rig* rig = state;
  rig->address = ours->address;
  body(rig);
  _exit(0);
}

static int status_of(struct child child) {
  int status = -1;
  assert_int_equal(waitpid(child.pid, &status, 0), child.pid);
  close(child.from);
  return status;
}

/* Leaves it a zombie, which must count as dead. */
static void strike(struct child child) { assert_ok(kill(child.pid, SIGKILL)); }

static void reap(struct child child) { assert_int_equal(status_of(child), SIGKILL); }

static void call(struct rig* rig) {
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  expect_event(rig->a.events, RDMA_CM_EVENT_ESTABLISHED);
}

static void answer(struct rig* rig) {
  take_request(rig);
  assert_ok(rdma_accept(rig->b.id, &rig->parameters));
  expect_event(rig->b.events, RDMA_CM_EVENT_ESTABLISHED);
}

static struct child connect_child(struct rig* rig, void (*body)(struct rig*)) {
  if (!rig->listener) start_listening(rig);
  const struct child child = spawn(rig, body);
  answer(rig);
  return child;
}

static void call_and_sleep(struct rig* rig) {
  call(rig);
  pause();
}

static int count_lines(const char* path, const char* text) {
  FILE* file = fopen(path, "re");
  assert_non_null(file);
  int count = 0;
  for (char line[1024]; fgets(line, sizeof line, file);) count += strstr(line, text) != NULL;
  fclose(file);
  return count;
}

enum { LARGE = BUFFER_SIZE / 4 };

static void offer_memory_and_stop(struct rig* rig) {
  call(rig);
  post_receive(&rig->a, 1, LARGE, 8);
  post_receive(&rig->a, 2, 2 * LARGE, LARGE);
  tell(rig->a.mr, sizeof *rig->a.mr);
  raise(SIGSTOP);
  for (int id = 1; id <= 2; ++id) expect(&rig->a, id, IBV_WC_SUCCESS);
  assert_filled(rig->a.buffer + LARGE, 8, 1);
  assert_filled(rig->a.buffer + 2 * LARGE, LARGE, 1);
}

static void a_stopped_process_still_receives_and_serves_its_memory(void** state) {
  struct rig* rig = *state;
  const struct child child = connect_child(rig, offer_memory_and_stop);
  struct ibv_mr region;
  hear(child, &region, sizeof region);
  assert_int_equal(waitpid(child.pid, NULL, WUNTRACED), child.pid);

  const struct end target = {.mr = &region, .buffer = region.addr};
  struct ibv_sge out = slice(&rig->b, 0, LARGE);
  struct ibv_sge in = slice(&rig->b, LARGE, LARGE);
  struct ibv_sge old = slice(&rig->b, 2 * LARGE, 8);
  fill(rig->b.buffer, LARGE, 1);
  post_send(&rig->b, 0, 8);
  post_send(&rig->b, 1, LARGE);
  post(&rig->b, request(IBV_WR_RDMA_WRITE, 2, &out, &target));
  post(&rig->b, request(IBV_WR_RDMA_READ, 3, &in, &target));
  post(&rig->b, request(IBV_WR_ATOMIC_CMP_AND_SWP, 4, &old, &target));
  for (int id = 0; id <= 4; ++id) expect(&rig->b, id, IBV_WC_SUCCESS);
  assert_filled(rig->b.buffer + LARGE, LARGE, 1);
  assert_filled(rig->b.buffer + 2 * LARGE, 8, 1);
  kill(child.pid, SIGCONT);
  assert_ok(status_of(child));
}

static void sleep_on_the_channel(struct rig* rig) {
  call(rig);
  assert_ok(ibv_req_notify_cq(rig->a.cq, 0));
  post_receive(&rig->a, 1, 0, 8);
  await_readable(rig->a.channel->fd);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
}

static void a_message_wakes_a_process_that_sleeps_on_its_channel(void** state) {
  struct rig* rig = *state;
  const struct child child = connect_child(rig, sleep_on_the_channel);
  post_send(&rig->b, 1, 8);
  assert_ok(status_of(child));
  expect(&rig->b, 1, IBV_WC_SUCCESS);
}

static void a_kill_disconnects_fails_waiting_sends_and_leaves_nothing(void** state) {
  struct rig* rig = *state;
  const struct child child = connect_child(rig, call_and_sleep);
  char name[64];
  snprintf(name, sizeof name, "/process/%d\n", child.pid);
  assert_true(count_lines("/proc/self/net/unix", name) > 0);
  const int arenas = count_lines("/proc/self/maps", "memfd:weft-softnic");
  post_send(&rig->b, 1, 8);
  strike(child);
  expect_event(rig->b.events, RDMA_CM_EVENT_DISCONNECTED);
  expect(&rig->b, 1, IBV_WC_RETRY_EXC_ERR);
  reap(child);
  drop_id(&rig->b);
  assert_int_equal(count_lines("/proc/self/net/unix", name), 0);
  assert_true(count_lines("/proc/self/maps", "memfd:weft-softnic") < arenas);
}

static void listen_and_sleep(struct rig* rig) {
  start_listening(rig);
  tell(&rig->address, sizeof rig->address);
  take_request(rig);
  tell("", 1);
  pause();
}

static void killing_a_listener_rejects_its_callers_and_frees_its_port(void** state) {
  struct rig* rig = *state;
  const struct child child = spawn(rig, listen_and_sleep);
  hear(child, &rig->address, sizeof rig->address);
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  hear(child, &(char){0}, 1);
  strike(child);
  expect_event(rig->a.events, RDMA_CM_EVENT_REJECTED);
  reap(child);
  start_listening(rig);
}

static void a_kill_fails_a_queue_pair_that_has_no_cm_to_tell_it(void** state) {
  struct rig* rig = *state;
  const struct child child = connect_child(rig, call_and_sleep);
  struct ibv_qp* qp = rig->b.id->qp;
  post_receive(&rig->b, 1, 0, 8);
  rig->b.id->qp = NULL;
  drop_id(&rig->b);
  strike(child);
  expect(&rig->b, 1, IBV_WC_WR_FLUSH_ERR);
  assert_ok(ibv_destroy_qp(qp));
  reap(child);
}

enum { SLOT = 60000 };

static void flood(struct rig* rig) {
  call(rig);
  for (unsigned sequence = 0;; ++sequence) {
    memset(rig->a.buffer, (uint8_t)sequence, SLOT);
    post_send(&rig->a, 0, sequence % 2 ? SLOT : 1);
    expect(&rig->a, 0, IBV_WC_SUCCESS);
  }
}

/* Checks the next message, if there is one, and reposts its receive. */
static bool take_message(struct end* end, unsigned* received, unsigned* sequence) {
  struct ibv_wc wc;
  if (ibv_poll_cq(end->cq, 1, &wc) == 0) return false;
  assert_int_equal(wc.status, IBV_WC_SUCCESS);
  assert_int_equal(wc.wr_id, (*received)++ % DEPTH); /* So no receive was lost or used twice. */
  assert_int_equal(wc.byte_len, *sequence % 2 ? SLOT : 1);
  assert_int_equal(end->buffer[wc.wr_id * SLOT + wc.byte_len - 1], (uint8_t)(*sequence)++);
  post_receive(end, wc.wr_id, wc.wr_id * SLOT, SLOT);
  return true;
}

static void kills_in_mid_send_lose_no_shared_receive_and_leave_no_lock_held(void** state) {
  struct rig* rig = *state;
  rig->shared_receives = true;
  equip(rig, &rig->b);
  for (int id = 0; id < DEPTH; ++id) post_receive(&rig->b, id, id * SLOT, SLOT);
  unsigned received = 0;
  for (unsigned round = 0; round < 25; ++round) {
    const struct child child = connect_child(rig, flood);
    unsigned sequence = 0;
    const double deadline = seconds() + 60;
    while (sequence < 20 + round) {
      take_message(&rig->b, &received, &sequence);
      assert_true(seconds() < deadline);
    }
    strike(child);
    expect_event(rig->b.events, RDMA_CM_EVENT_DISCONNECTED);
    drop_id(&rig->b);
    while (take_message(&rig->b, &received, &sequence)) continue;
    reap(child);
  }
}

static void write_until_refused(struct rig* rig) {
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  struct ibv_mr region;
  const struct event reply = expect_event(rig->a.events, RDMA_CM_EVENT_ESTABLISHED);
  memcpy(&region, reply.data, sizeof region);
  const struct end target = {.mr = &region, .buffer = region.addr};
  struct ibv_sge sge = slice(&rig->a, 0, BUFFER_SIZE);
  memset(rig->a.buffer, 1, BUFFER_SIZE);
  for (int writes = 0;; ++writes) {
    post(&rig->a, request(IBV_WR_RDMA_WRITE, 0, &sge, &target));
    if (next_completion(rig->a.cq).status != IBV_WC_SUCCESS) return;
    if (writes == 0) tell("", 1);
  }
}

static void no_write_lands_once_its_region_or_queue_pair_is_closed(void** state) {
  struct rig* rig = *state;
  start_listening(rig);
  for (int round = 0; round < 10; ++round) {
    const struct child child = spawn(rig, write_until_refused);
    take_request(rig);
    struct ibv_mr* mr = ibv_reg_mr(rig->pd, rig->b.buffer, BUFFER_SIZE, ALL_ACCESS);
    assert_ok(rdma_accept(rig->b.id, &(struct rdma_conn_param){mr, sizeof *mr}));
    hear(child, &(char){0}, 1);
    assert_ok(round % 2 ? ibv_dereg_mr(mr) : move_to(rig->b.id->qp, IBV_QPS_ERR));
    rig->b.buffer[BUFFER_SIZE - 1] = 0;
    assert_ok(status_of(child));
    assert_int_equal(rig->b.buffer[BUFFER_SIZE - 1], 0);
    if (round % 2 == 0) assert_ok(ibv_dereg_mr(mr));
    drop_id(&rig->b);
  }
}

static void call_and_leave_an_heir(struct rig* rig) {
  call(rig);
  const pid_t heir = fork();
  if (heir == 0) {
    alarm(60);
    drop_id(&rig->a); /* As an exit handler might. */
    tell(&(pid_t){getpid()}, sizeof heir);
  }
  pause();
}

static void a_forked_child_neither_harms_its_parent_nor_hides_its_death(void** state) {
  struct rig* rig = *state;
  const struct child child = connect_child(rig, call_and_leave_an_heir);
  pid_t heir = 0;
  hear(child, &heir, sizeof heir);
  round_trip(&rig->b);
  assert_false(readable(rig->b.events->fd));
  strike(child);
  expect_event(rig->b.events, RDMA_CM_EVENT_DISCONNECTED);
  reap(child);
  assert_ok(kill(heir, SIGKILL));
}

static void exchange(struct rig* rig, unsigned seed) {
  fill(rig->a.buffer, 100, seed);
  post_receive(&rig->b, 1, 0, 100);
  post_send(&rig->a, 2, 100);
  expect(&rig->a, 2, IBV_WC_SUCCESS);
  expect(&rig->b, 1, IBV_WC_SUCCESS);
  assert_filled(rig->b.buffer, 100, seed);
}

static void run_a_job_then_ruin_it(struct rig* rig) {
  ((struct sockaddr_in*)&rig->address)->sin_port = 0;
  connect_rig(rig);
  tell(&rig->a.id->qp->qp_num, sizeof(uint32_t));
  for (int i = 0; i < 2000; ++i) exchange(rig, 2);
  set_fault("port", "down");
  set_fault("removed", "1");
  raise(SIGKILL);
}

static void an_unrelated_job_disturbs_nothing(void** state) {
  struct rig* rig = *state;
  const struct child child = spawn(rig, run_a_job_then_ruin_it);
  uint32_t theirs = 0;
  hear(child, &theirs, sizeof theirs);
  assert_true(theirs != rig->a.id->qp->qp_num && theirs != rig->b.id->qp->qp_num);
  for (int i = 0; i < 2000; ++i) exchange(rig, 1);
  reap(child);
  exchange(rig, 1);
  assert_false(readable(rig->context->async_fd) || readable(rig->b.events->fd));
}

static void listen_without_a_second_device(struct rig* rig) {
  set_fault("devices", "1");
  rig->address = parse_address("0.0.0.0");
  start_listening(rig);
  const in_port_t port = rdma_get_src_port(rig->listener);
  tell(&port, sizeof port);
  pause();
}

static void a_process_that_lacks_a_device_is_unreachable_at_its_address(void** state) {
  struct rig* rig = *state;
  set_fault("devices", "2");
  const struct child child = spawn(rig, listen_without_a_second_device);
  rig->source = rig->address;
  rig->address = parse_address("127.77.1.1");
  hear(child, &((struct sockaddr_in*)&rig->address)->sin_port, sizeof(in_port_t));
  set_fault("cm_timeout", "50000");
  find_route(rig);
  assert_ok(rdma_connect(rig->a.id, &rig->parameters));
  assert_int_equal(expect_event(rig->a.events, RDMA_CM_EVENT_UNREACHABLE).cm.status, -ETIMEDOUT);
  strike(child);
  reap(child);
}

static void call_with_only_a_second_device(struct rig* first) {
  set_fault("devices", "2");
  set_fault("hidden.0", "1");
  struct rig* rig = open_rig_at("127.77.1.1");
  rig->address = first->address;
  call(rig);
  post_send(&rig->a, 1, 8);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
  pause();
}

static void processes_with_no_device_in_common_still_connect(void** state) {
  struct rig* rig = *state;
  const struct child child = connect_child(rig, call_with_only_a_second_device);
  post_receive(&rig->b, 1, 0, 8);
  expect(&rig->b, 1, IBV_WC_SUCCESS);
  const struct sockaddr_storage second = parse_address("127.77.1.1");
  assert_int_equal(rig->b.id->route.addr.dst_sin.sin_addr.s_addr,
                   ((const struct sockaddr_in*)&second)->sin_addr.s_addr);
  strike(child);
  reap(child);
}

static void call_and_be_cut_off(struct rig* rig) {
  call(rig);
  post_receive(&rig->a, 1, 0, 8);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
  set_fault("cut.0", "on");
  raise(SIGKILL);
}

static void a_death_behind_a_cut_is_found_only_by_a_timeout(void** state) {
  struct rig* rig = *state;
  start_listening(rig);
  uint8_t timeout = 13; /* Seven tries of 34 ms, which is longer than the wait for the dead. */
  assert_ok(
      rdma_set_option(rig->listener, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
  const struct child child = connect_child(rig, call_and_be_cut_off);
  post_send(&rig->b, 1, 8);
  reap(child);
  expect(&rig->b, 1, IBV_WC_SUCCESS);
  const double start = seconds();
  post_send(&rig->b, 2, 8);
  expect(&rig->b, 2, IBV_WC_RETRY_EXC_ERR);
  assert_true(seconds() - start > 0.23);
  assert_false(readable(rig->b.events->fd));
}

static void receive_from_the_group(struct rig* rig) {
  join_group(rig, &rig->a, "239.77.0.3");
  post_receive(&rig->a, 1, 0, HEADER + 8);
  tell("", 1);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
  assert_filled(rig->a.buffer + HEADER, 8, 1);
}

static void send_to_the_group(struct rig* rig) {
  join_group(rig, &rig->a, "239.77.0.3");
  fill(rig->a.buffer, 8, 1);
  post_send(&rig->a, 1, 8);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
}

static void a_newcomers_first_datagram_reaches_every_member(void** state) {
  struct rig* rig = *state;
  struct child members[3];
  for (int i = 0; i < 3; ++i) members[i] = spawn(rig, receive_from_the_group);
  for (int i = 0; i < 3; ++i) hear(members[i], &(char){0}, 1);
  assert_ok(status_of(spawn(rig, send_to_the_group)));
  for (int i = 0; i < 3; ++i) assert_ok(status_of(members[i]));
}

static void expect_the_port_taken(struct rig* rig) {
  assert_ok(rdma_create_id(rig->a.events, &rig->a.id, NULL, RDMA_PS_TCP));
  assert_fails(rdma_bind_addr(rig->a.id, (struct sockaddr*)&rig->address), EADDRINUSE);
}

static void jobs_share_ports_unless_their_fabrics_differ(void** state) {
  struct rig* rig = *state;
  start_listening(rig);
  assert_ok(status_of(spawn(rig, expect_the_port_taken)));
  const char* inherited = getenv("WEFT_SOFTNIC_FABRIC");
  char* ours = strdup(inherited ? inherited : "");
  setenv("WEFT_SOFTNIC_FABRIC", "another job", 1);
  const struct child child = spawn(rig, connect_rig);
  setenv("WEFT_SOFTNIC_FABRIC", ours, 1);
  free(ours);
  assert_ok(status_of(child));
  assert_false(readable(rig->b.events->fd));
}

static void send_without_system_calls(struct rig* rig) {
  call(rig);
  set_fault("yield", "0");
  struct ibv_wc wc;
  struct ibv_send_wr* bad = NULL;
  struct ibv_sge sge = slice(&rig->a, 0, 4096);
  struct ibv_send_wr wr = request(IBV_WR_SEND, 0, &sge, NULL);
  raise(SIGSTOP); /* Until the parent has posted its receives. */
  assert_ok(allow_only_system_call(SYS_exit_group));
  long failures = 0;
  for (int i = 0; i < DEPTH; ++i) {
    failures += ibv_post_send(rig->a.id->qp, &wr, &bad) != 0 || ibv_poll_cq(rig->a.cq, 1, &wc) != 1;
    for (int idle = 0; idle < 1000; ++idle) failures += ibv_poll_cq(rig->a.cq, 1, &wc) != 0;
  }
  syscall(SYS_exit_group, failures != 0);
}

static void sending_and_polling_make_no_system_call(void** state) {
  struct rig* rig = *state;
  const struct child child = connect_child(rig, send_without_system_calls);
  for (int id = 0; id < DEPTH; ++id) post_receive(&rig->b, id, 0, 4096);
  assert_int_equal(waitpid(child.pid, NULL, WUNTRACED), child.pid);
  kill(child.pid, SIGCONT);
  assert_ok(status_of(child));
  for (int id = 0; id < DEPTH; ++id) expect(&rig->b, id, IBV_WC_SUCCESS);
}

static void connect_a_thousand_times(struct rig* rig) {
  assert_ok(setrlimit(RLIMIT_NOFILE, &(struct rlimit){1024, 1024}));
  enum { CONNECTIONS = 1000 };
  static struct rdma_cm_id* callers[CONNECTIONS];
  rig->shared_receives = true;
  start_listening(rig);
  for (int i = 0; i < CONNECTIONS; ++i) {
    find_route(rig);
    callers[i] = rig->a.id;
  }
  /* All at once, which overfills the link's socket. */
  for (int i = 0; i < CONNECTIONS; ++i) assert_ok(rdma_connect(callers[i], &rig->parameters));
  for (int i = 0; i < CONNECTIONS; ++i) {
    take_request(rig);
    assert_ok(rdma_accept(rig->b.id, &rig->parameters));
  }
  rig->b.id = NULL;
  for (int i = 0; i < CONNECTIONS; ++i) {
    rig->a.id = expect_event(rig->a.events, RDMA_CM_EVENT_ESTABLISHED).cm.id;
    assert_ptr_equal(rig->a.id, callers[i]);
    exchange(rig, i);
  }
}

static void a_thousand_connections_fit_in_1024_descriptors(void** state) {
  struct rig* rig = *state;
  assert_ok(status_of(spawn(rig, connect_a_thousand_times)));
}

/* Leaves a message staged for `b`, in a thread to which the kernel then denies its copies. */
static void stage_and_deny_access(struct rig* rig) {
  connect_rig(rig);
  fill(rig->a.buffer, 8, 1);
  post_receive(&rig->b, 1, 0, 8);
  post_send(&rig->a, 2, 8);
  expect(&rig->a, 2, IBV_WC_SUCCESS);
  assert_ok(deny_system_call(SYS_process_vm_writev));
}

static void write_over_a_staged_message(struct rig* rig) {
  stage_and_deny_access(rig);
  struct ibv_sge sge = slice(&rig->a, 8, 8);
  post(&rig->a, request(IBV_WR_RDMA_WRITE, 3, &sge, &rig->b));
  expect(&rig->a, 3, IBV_WC_REM_OP_ERR);
  expect(&rig->b, 1, IBV_WC_SUCCESS);
  assert_filled(rig->b.buffer, 8, 1);
}

static void deregister_under_a_staged_message(struct rig* rig) {
  stage_and_deny_access(rig);
  assert_ok(ibv_dereg_mr(rig->b.mr));
  assert_filled(rig->b.buffer, 8, 1);
  memset(rig->b.buffer, 0, 8);
  expect(&rig->b, 1, IBV_WC_SUCCESS);
  assert_zero(rig->b.buffer, 8);
}

static void denied_access_to_memory_loses_no_staged_message(void** state) {
  assert_ok(status_of(spawn(*state, write_over_a_staged_message)));
  assert_ok(status_of(spawn(*state, deregister_under_a_staged_message)));
}

static void offer_a_queue_pair_and_stop(struct rig* rig) {
  assert_ok(rdma_create_id(rig->a.events, &rig->a.id, NULL, RDMA_PS_UDP));
  ((struct sockaddr_in*)&rig->address)->sin_port = 0;
  assert_ok(rdma_bind_addr(rig->a.id, (struct sockaddr*)&rig->address));
  equip(rig, &rig->a);
  tell(&rig->a.id->qp->qp_num, sizeof(uint32_t));
  raise(SIGSTOP);
}

static void datagrams_to_a_stopped_stranger_do_not_block_the_queue(void** state) {
  struct rig* rig = *state;
  rig->port_space = RDMA_PS_UDP;
  connect_rig(rig);
  const struct child child = spawn(rig, offer_a_queue_pair_and_stop);
  hear(child, &rig->a.remote_qp, sizeof rig->a.remote_qp);
  assert_int_equal(waitpid(child.pid, NULL, WUNTRACED), child.pid);
  for (int id = 0; id < DEPTH - 1; ++id) post_send(&rig->a, id, 8);
  rig->a.remote_qp = rig->b.id->qp->qp_num;
  post_receive(&rig->b, 1, 0, HEADER + 8);
  post_send(&rig->a, DEPTH - 1, 8);
  expect(&rig->b, 1, IBV_WC_SUCCESS);
  for (int id = 0; id < DEPTH; ++id) expect(&rig->a, id, IBV_WC_SUCCESS);
  strike(child);
  reap(child);
}

static void arm_and_stop(struct rig* rig) {
  start_listening(rig);
  tell(&rig->address, sizeof rig->address);
  answer(rig);
  assert_ok(ibv_req_notify_cq(rig->b.cq, 0));
  for (int id = 1; id <= 3; ++id) post_receive(&rig->b, id, 0, 8);
  raise(SIGSTOP);
  await_readable(rig->b.channel->fd);
  expect(&rig->b, 1, IBV_WC_SUCCESS);
  expect(&rig->b, 2, IBV_WC_LOC_LEN_ERR);
  expect(&rig->b, 3, IBV_WC_WR_FLUSH_ERR);
}

static void fill_the_socket_then_send_and_exit(struct rig* rig) {
  call(rig);
  raise(SIGSTOP); /* Until the receiver has stopped. */
  for (int i = 0; i < 1000; ++i) {
    struct rdma_cm_id* id = NULL;
    assert_ok(rdma_create_id(rig->a.events, &id, NULL, RDMA_PS_TCP));
    assert_ok(rdma_resolve_addr(id, NULL, (struct sockaddr*)&rig->address, 0));
    assert_ok(rdma_resolve_route(id, 0));
    assert_ok(rdma_connect(id, &rig->parameters));
  }
  post_send(&rig->a, 1, 8);
  post_send(&rig->a, 2, 9);
  expect(&rig->a, 1, IBV_WC_SUCCESS);
  expect(&rig->a, 2, IBV_WC_REM_INV_REQ_ERR);
  exit(0);
}

static void a_senders_exit_loses_neither_a_wake_up_nor_a_flush(void** state) {
  struct rig* rig = *state;
  const struct child receiver = spawn(rig, arm_and_stop);
  hear(receiver, &rig->address, sizeof rig->address);
  const struct child sender = spawn(rig, fill_the_socket_then_send_and_exit);
  assert_int_equal(waitpid(receiver.pid, NULL, WUNTRACED), receiver.pid);
  assert_int_equal(waitpid(sender.pid, NULL, WUNTRACED), sender.pid);
  kill(sender.pid, SIGCONT);
  assert_ok(status_of(sender));
  kill(receiver.pid, SIGCONT);
  assert_ok(status_of(receiver));
}

int main(int argc, char** argv) {
  const struct CMUnitTest tests[] = {
      TEST(a_stopped_process_still_receives_and_serves_its_memory),
      TEST(a_message_wakes_a_process_that_sleeps_on_its_channel),
      TEST(a_kill_disconnects_fails_waiting_sends_and_leaves_nothing),
      TEST(killing_a_listener_rejects_its_callers_and_frees_its_port),
      TEST(a_kill_fails_a_queue_pair_that_has_no_cm_to_tell_it),
      TEST(kills_in_mid_send_lose_no_shared_receive_and_leave_no_lock_held),
      TEST(no_write_lands_once_its_region_or_queue_pair_is_closed),
      TEST(a_forked_child_neither_harms_its_parent_nor_hides_its_death),
      CONNECTED_TEST(an_unrelated_job_disturbs_nothing),
      TEST(a_process_that_lacks_a_device_is_unreachable_at_its_address),
      TEST(processes_with_no_device_in_common_still_connect),
      TEST(a_death_behind_a_cut_is_found_only_by_a_timeout),
      TEST(a_newcomers_first_datagram_reaches_every_member),
      TEST(jobs_share_ports_unless_their_fabrics_differ),
      TEST(sending_and_polling_make_no_system_call),
      TEST(a_thousand_connections_fit_in_1024_descriptors),
      TEST(denied_access_to_memory_loses_no_staged_message),
      TEST(datagrams_to_a_stopped_stranger_do_not_block_the_queue),
      TEST(a_senders_exit_loses_neither_a_wake_up_nor_a_flush),
  };
  return RUN_TESTS(tests, argc, argv);
}
