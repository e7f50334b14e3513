// Random traffic of every kind among several nodes, checked against what must come of it: each
// message and atomic takes effect once and in order, each operation ends once, a write is never
// repeated after its target has heard of it, and no buffer is used after its completion.
#pragma once

#include "../support.h"

struct model;

/// With FI_EP_MSG there must be two nodes. Capabilities and order are added to `options`.
struct model* open_model(size_t node_count, struct options options, uint64_t seed);
/// Two nodes with options of their own.
struct model* open_unlike_model(struct options a, struct options b, uint64_t seed);
/// Makes some of the messages long enough to be striped. Call it before any traffic.
void lengthen_messages(struct model* model);
struct node* model_node(const struct model* model, size_t index);
/// From now on, one operation in `rate` has a bad key, and it alone must fail.
void spoil_keys(struct model* model, unsigned rate);

/// Every node sends to every other, with no progress between the calls.
void send_all_to_all(struct model* model);
/// Starts this many operations, while it drives nodes at random.
void run_model(struct model* model, size_t operations);
/// Waits until all have ended, and checks the memory that they leave.
void settle_model(struct model* model);
/// Stops the faults, and lets every session recover. Until then closing one node may have to wait
/// for another, which the same thread would have to drive.
void calm_model(struct model* model);
