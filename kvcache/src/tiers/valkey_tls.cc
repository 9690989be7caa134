#include "tiers/valkey_tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <valkey/tls.h>
#include <valkey/valkey.h>

#include "errors.h"

namespace kvcache::internal {
namespace {

absl::Status Refuse(const char* what) {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return Invalid(what, ": ", reason != nullptr ? reason : "unknown reason");
}

void SetError(valkeyContext* connection, const char* reason) {
  connection->err = VALKEY_ERR_OTHER;
  snprintf(connection->errstr, sizeof(connection->errstr), "TLS: %s", reason);
}

bool ExpectName(SSL* session, const char* name) {
  if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), name) == 1) return true;
  return SSL_set1_host(session, name) == 1 && SSL_set_tlsext_host_name(session, name) == 1;
}

}  // namespace

absl::StatusOr<std::shared_ptr<ValkeyTls>> ValkeyTls::Create(const Url& url) {
  const std::string ca = url.Option("ca");
  const std::string cert = url.Option("cert");
  const std::string key = url.Option("key", cert);
  if (cert.empty() && !key.empty()) return Invalid("key: got one, but no cert");

  auto tls = std::make_shared<ValkeyTls>();
  tls->server_name_ = url.Option("server_name");
  tls->context_.reset(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  SSL_CTX* context = tls->context_.get();
  if (context == nullptr) return Refuse("url: cannot set up TLS");
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  // OpenSSL would ask the terminal for an encrypted key's pass phrase.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });
  if ((ca.empty() ? SSL_CTX_set_default_verify_paths(context)
                  : SSL_CTX_load_verify_locations(context, ca.c_str(), nullptr)) != 1) {
    return Refuse("ca: needs a readable PEM file of certificates");
  }
  if (cert.empty()) return tls;
  if (SSL_CTX_use_certificate_chain_file(context, cert.c_str()) != 1) {
    return Refuse("cert: needs a readable PEM file of certificates");
  }
  if (SSL_CTX_use_PrivateKey_file(context, key.c_str(), SSL_FILETYPE_PEM) != 1) {
    return Refuse("key: needs a readable PEM file with the unencrypted key of cert");
  }
  return tls;
}

int ValkeyTls::Start(valkeyContext* connection) const {
  if (connection->err != 0) return VALKEY_ERR;
  SSL* session = SSL_new(context_.get());
  const char* name = server_name_.empty() ? connection->tcp.host : server_name_.c_str();
  const bool ready = session != nullptr && ExpectName(session, name);
  // On success the connection owns the session.
  if (ready && valkeyInitiateTLS(connection, session) == VALKEY_OK) return VALKEY_OK;

  if (!ready) {
    SetError(connection, "cannot start a session");
  } else if (const auto verdict = SSL_get_verify_result(session); verdict != X509_V_OK) {
    SetError(connection, X509_verify_cert_error_string(verdict));
  }
  SSL_free(session);
  return VALKEY_ERR;
}

}  // namespace kvcache::internal
