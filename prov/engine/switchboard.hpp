// An engine endpoint's listener, which gives each connection request to the line that it is for.
#pragma once

#include <boost/intrusive/set.hpp>
#include <vector>

#include "engine/line.hpp"
#include "engine/mailbox.hpp"

namespace weft {
class Domain;
}

namespace weft::engine {

class Switchboard;

/// A MSG endpoint, as its line sees it. These run under the control mutex.
class ConnectionObserver {
 public:
  virtual void on_connected(Bytes application_data) = 0;
  virtual void on_refused(Error error, Bytes application_data) = 0;
  virtual void on_shutdown() = 0;

 protected:
  ~ConnectionObserver() = default;
};

/// One context of an endpoint, as lines see it. Only `accepting` changes, under the control mutex.
class Terminal {
 public:
  /// Makes a session for a peer that has called. May throw std::bad_alloc.
  virtual Line& open_line(const LineKey& key) = 0;

  Switchboard* switchboard = nullptr;
  Mailbox* mailbox = nullptr;
  ConnectionObserver* observer = nullptr;  ///< Null on an RDM endpoint.
  ibv_qp_init_attr queue_pair = {};
  Terms terms;
  uint8_t context_index = 0;
  bool accepting = true;  ///< New sessions, that is. Old ones may always resume.

 protected:
  ~Terminal() = default;
};

class Switchboard final : verbs::CmHandler, Pinned {
 public:
  Switchboard(Domain& domain, size_t contexts, uint32_t traffic_class);

  Domain& domain() const { return domain_; }
  uint32_t traffic_class() const { return traffic_class_; }
  /// Empty until it is bound.
  const Address& address() const { return address_; }

  /// Replaces an earlier address.
  Result<> bind(const Address& address);
  /// Takes an id that is bound already.
  void adopt(verbs::CmId id);
  /// Does nothing the second time.
  Result<> listen();
  /// Frees the address, so that peers find no listener.
  void stop();

  void add(Terminal& terminal);
  void remove(const Terminal& terminal);

  // Under the control mutex. A line leaves by unlinking itself.
  void add(Line& line) { lines_.insert(line); }
  Line* find(const LineKey& key);

 private:
  struct KeyOf {
    using type = LineKey;
    const LineKey& operator()(const Line& line) const { return line.key(); }
  };

  void on_request(verbs::CmId request, const verbs::CmEvent& event) override;
  void on_cm_event(const verbs::CmEvent& event) override;
  std::expected<Line*, Refusal> line_for(const Address& caller, const Hello& hello);

  Domain& domain_;
  uint32_t traffic_class_;
  Address address_;
  bool listening_ = false;
  std::vector<Terminal*> terminals_;
  boost::intrusive::set<Line, boost::intrusive::key_of_value<KeyOf>,
                        boost::intrusive::constant_time_size<false>>
      lines_;
  verbs::CmId listener_;
};

/// Rejects a request, and destroys its id.
void refuse_request(verbs::CmId request, Refusal refusal);

}  // namespace weft::engine
