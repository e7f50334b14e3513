// Single objects beside a node's own, and threads that block in them.
#pragma once

#include <netinet/in.h>
#include <pthread.h>

#include "node.h"

// Each of these points to a handle that is closed when the test ends, unless CLOSE has cleared it.
struct fid_eq** extra_eq(struct node* node, struct fi_eq_attr attr);
struct fid_cntr** extra_counter(struct node* node, enum fi_wait_obj wait);
struct fid_av** extra_av(struct node* node, struct fi_av_attr* attr);
/// A cleared handle of any type, for the test to open.
void* closed_at_end(void);

/// Another fabric, as an application that asked for this API version gets it, and a domain in it.
struct fid_domain* domain_of_version(struct node* node, uint32_t version);

/// 192.0.2.0 plus `host`. Nothing is ever sent there.
struct sockaddr_in example_address(uint32_t host, uint16_t port);

int wait_descriptor(struct fid* fid);
bool is_readable(int descriptor);
/// Calls fi_trywait until it allows sleeping, so there must be nothing to read.
void prepare_to_sleep(struct node* node, struct fid* fid);

/// A thread that makes calls and returns a result. It must assert nothing.
struct worker;
struct worker* start_worker(long (*body)(void*), void* argument);
/// Returns once the thread sleeps in the kernel.
void await_sleep(const struct worker* worker);
bool has_finished(const struct worker* worker);
/// How often it has gone to sleep.
long sleeps_of(const struct worker* worker);
pthread_t thread_of(const struct worker* worker);
long join_worker(struct worker* worker);
