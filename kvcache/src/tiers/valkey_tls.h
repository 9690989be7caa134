#pragma once

#include <memory>

#include "tiers/url.h"

struct ssl_ctx_st;
struct valkeyContext;

namespace kvcache::internal {

// Starts TLS on libvalkey's connections. Its own helper checks the server's certificate, but not
// that the certificate names the server.
class ValkeyTls {
 public:
  // From the options ca, cert, key and server_name.
  static absl::StatusOr<std::shared_ptr<ValkeyTls>> Create(const Url& url);

  // Returns VALKEY_OK, or leaves the connection in error so that nothing is sent on it.
  int Start(valkeyContext* connection) const;

 private:
  std::shared_ptr<ssl_ctx_st> context_;
  std::string server_name_;
};

}  // namespace kvcache::internal
