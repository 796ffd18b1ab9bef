#include "server/route_table.h"

namespace sapwood {
namespace {

using enum Access;
using enum Work;

constexpr Route kRoutes[] = {
    {"/v1/chat/completions", "POST", kUser, kJson, routes::chat_completions},
    {"/v1/completions", "POST", kUser, kJson, routes::completions},
    {"/v1/responses", "POST", kUser, kJson, routes::create_response},
    {"/v1/responses/{id}", "GET, DELETE", kUser, kBlocking, routes::stored_response},
    {"/v1/responses/{id}/cancel", "POST", kUser, kBlocking, routes::cancel_response},
    {"/v1/messages", "POST", kUser, kJson, routes::create_message},
    {"/v1/messages/count_tokens", "POST", kUser, kJson, routes::count_message_tokens},
    {"/generate", "POST, PUT", kUser, kJson, routes::generate},
    {"/tokenize", "POST", kUser, kJson, routes::tokenize},
    {"/v1/tokenize", "POST", kUser, kJson, routes::tokenize},
    {"/detokenize", "POST", kUser, kJson, routes::detokenize},
    {"/v1/detokenize", "POST", kUser, kJson, routes::detokenize},

    {"/v1/embeddings", "POST", kUser, kJson, routes::embeddings},
    {"/encode", "POST, PUT", kUser, kJson, routes::encode},
    {"/classify", "POST, PUT", kUser, kJson, routes::encode},
    {"/v1/classify", "POST", kUser, kJson, routes::classify},
    {"/v1/rerank", "POST, PUT", kUser, kJson, routes::rerank},
    {"/v1/score", "POST", kUser, kJson, routes::score},

    {"/v1/files", "POST", kUser, kUpload, routes::upload_file},
    {"/v1/files", "GET", kUser, kBlocking, routes::list_files},
    {"/v1/files/{id}", "GET", kUser, kBlocking, routes::retrieve_file},
    {"/v1/files/{id}", "DELETE", kUser, kBlocking, routes::delete_file},
    {"/v1/files/{id}/content", "GET", kUser, kBlocking, routes::file_content},
    {"/v1/batches", "POST", kUser, kJson, routes::create_batch},
    {"/v1/batches", "GET", kUser, kBlocking, routes::list_batches},
    {"/v1/batches/{id}", "GET", kUser, kBlocking, routes::retrieve_batch},
    {"/v1/batches/{id}/cancel", "POST", kUser, kBlocking, routes::cancel_batch},

    {"/health", "GET, HEAD", kOpen, kInstant, routes::health},
    {"/ready", "GET, HEAD", kOpen, kInstant, routes::health},
    {"/health_generate", "GET, HEAD", kOpen, kBlocking, routes::health_generate},
    {"/metrics", "GET, HEAD", kOpen, kInstant, routes::metrics},
    {"/v1/models", "GET, HEAD", kUser, kInstant, routes::list_models},
    {"/v1/models/{model}", "GET, HEAD", kUser, kInstant, routes::retrieve_model},
    {"/model_info", "GET, HEAD", kUser, kInstant, routes::model_info},
    {"/get_model_info", "GET, HEAD", kUser, kInstant, routes::model_info},
    {"/server_info", "GET, HEAD", kUser, kInstant, routes::server_info},
    {"/get_server_info", "GET, HEAD", kUser, kInstant, routes::server_info},
    {"/v1/loads", "GET, HEAD", kUser, kInstant, routes::loads},
    {"/get_load", "GET, HEAD", kUser, kInstant, routes::get_load},
    {"/openapi.json", "GET, HEAD", kUser, kBlocking, routes::openapi},
    {"/", "GET, HEAD", kOpen, kInstant, routes::page},
    {"/page/{name}", "GET, HEAD", kOpen, kInstant, routes::page_file},

    {"/flush_cache", "GET, POST", kAdmin, kBlocking, routes::flush_cache},
    {"/abort_request", "POST", kAdmin, kJson, routes::abort_request},
    {"/pause_generation", "POST", kAdmin, kOptionalJson, routes::pause_generation},
    {"/continue_generation", "POST", kAdmin, kBlocking, routes::continue_generation},
    {"/start_profile", "GET, POST", kAdmin, kOptionalJson, routes::start_profile},
    {"/stop_profile", "GET, POST", kAdmin, kBlocking, routes::stop_profile},
    {"/load_lora_adapter", "POST", kAdmin, kJson, routes::load_adapter},
    {"/unload_lora_adapter", "POST", kAdmin, kJson, routes::unload_adapter},
    {"/update_weights_from_disk", "POST", kAdmin, kJson, routes::update_weights},
    {"/update_weight_version", "POST", kAdmin, kJson, routes::update_weight_version},
    {"/release_memory_occupation", "GET, POST", kAdmin, kOptionalJson, routes::release_memory},
    {"/resume_memory_occupation", "GET, POST", kAdmin, kOptionalJson, routes::resume_memory},
    {"/weights_checker", "GET, POST", kAdmin, kOptionalJson, routes::check_weights},
    {"/hicache/storage-backend", "GET", kAdmin, kBlocking, routes::describe_storage},
    {"/hicache/storage-backend", "PUT", kAdmin, kJson, routes::attach_storage},
    {"/hicache/storage-backend", "DELETE", kAdmin, kBlocking, routes::detach_storage},
    {"/hicache/storage-backend/clear", "POST", kAdmin, kBlocking, routes::clear_storage},
};

}  // namespace

bool Route::allows(std::string_view method) const {
  return sapwood::format(" {},", methods).find(sapwood::format(" {},", method)) !=
         std::string::npos;
}

std::optional<std::string_view> Route::match(std::string_view request_path) const {
  if (request_path.size() > 1 && request_path.ends_with('/')) {
    request_path.remove_suffix(1);
  }
  const size_t open = path.find('{');
  if (open == std::string_view::npos) {
    return request_path == path ? std::optional(std::string_view()) : std::nullopt;
  }
  const std::string_view tail = path.substr(path.find('}') + 1);
  if (request_path.size() <= open + tail.size() ||
      !request_path.starts_with(path.substr(0, open)) || !request_path.ends_with(tail)) {
    return std::nullopt;
  }
  const std::string_view id = request_path.substr(open, request_path.size() - open - tail.size());
  const bool fits = path.ends_with("{model}") || id.find('/') == std::string_view::npos;
  return fits ? std::optional(id) : std::nullopt;
}

std::span<const Route> route_table() {
  return kRoutes;
}

}  // namespace sapwood
