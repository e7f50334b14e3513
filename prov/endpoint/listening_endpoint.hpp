// What the endpoints on the engine have in common.
#pragma once

#include <memory>

#include "endpoint/engine.hpp"
#include "endpoint/shared_context.hpp"

namespace weft {

/// An endpoint whose name is the address of its listener.
class ListeningEndpoint : public Endpoint {
 public:
  Result<Address> name() override;
  Result<> set_name(const Address& address) override;

 protected:
  ListeningEndpoint(Domain& domain, const fi_info& info, size_t fid_class, size_t contexts,
                    void* context);

  /// Opens the context with this index, in a worker of its own if `shared` is null.
  /// `permits_sharing` is the context's own FI_OPT_SHARED_MEMORY_PERMITTED.
  Result<std::unique_ptr<EngineContext>> open_engine_context(
      std::shared_ptr<EngineWorker> shared, uint8_t index, bool permits_sharing,
      rc::ConnectionObserver* observer = nullptr);

  rc::Listener listener_;
};

/// The options of an endpoint or a context. Until it is enabled it has no EngineContext.
class ContextOptions {
 public:
  static bool has(int name) {
    return name == FI_OPT_MIN_MULTI_RECV || name == FI_WEFT_OPT_STATISTICS;
  }

  Result<> get(const EngineContext* engine_context, int name, void* value, size_t* length) const;
  Result<> set(EngineContext* engine_context, int name, const void* value, size_t length);
  /// Passes on what was set before there was an EngineContext.
  void apply(EngineContext& engine_context) const;

 private:
  std::optional<size_t> multi_receive_minimum_;
};

/// An endpoint with one transmit and one receive context, either of which may be shared.
class SingleEndpoint : public ListeningEndpoint {
 public:
  void finish(Domain::Guard& guard) override;
  Result<> get_option(int name, void* value, size_t* length) const override;
  Result<> set_option(int name, const void* value, size_t length) override;

 protected:
  SingleEndpoint(Domain& domain, const fi_info& info, void* context)
      : ListeningEndpoint(domain, info, FI_CLASS_EP, 1, context) {}

  Result<Started> start_context(rc::ConnectionObserver* observer);
  Result<> bind_shared(::fid& context) override { return shared_.bind(*this, context); }
  void forbid_shared_memory() override;

  SharedContexts shared_;
  ContextOptions options_;
  std::unique_ptr<EngineContext> context_;
};

/// If FI_WEFT_STATS asks for it.
void log_statistics(const EngineContext& engine_context);

}  // namespace weft
