#include "server/api/response_writer.h"

#include <ctime>
#include <utility>

#include "server/api/block_writer.h"
#include "server/random_id.h"

namespace sapwood {
namespace {

using enum Piece::Kind;

Json content_part(const ReplyBlock& block) {
  if (block.kind == kReasoning) {
    return Json::object({{"type", "reasoning_text"}, {"text", block.text}});
  }
  return Json::object(
      {{"type", "output_text"}, {"text", block.text}, {"annotations", Json::array()}});
}

Json output_item(const ReplyBlock& block, const std::string& id, bool is_done) {
  const char* status = !is_done ? "in_progress" : block.is_whole ? "completed" : "incomplete";
  Json item = Json::object({{"id", id}, {"status", status}});
  if (block.kind == kCall) {
    item.set("type", "function_call");
    item.set("call_id", block.call_id);
    item.set("name", block.name);
    item.set("arguments", block.text);
    return item;
  }
  item.set("type", block.kind == kText ? "message" : "reasoning");
  item.set(block.kind == kText ? "role" : "summary",
           block.kind == kText ? "assistant" : Json::array());
  item.set("content", is_done ? Json::array({content_part(block)}) : Json::array());
  return item;
}

class ResponseWriter final : public BlockWriter {
 public:
  ResponseWriter(Call& call, ChatRules rules, Json response, Transcript conversation)
      : BlockWriter(call, std::move(rules)),
        store_(call.fields.flag("store").value_or(true) ? &call.service.responses : nullptr),
        response_(std::move(response)),
        conversation_(std::move(conversation)) {}

  void write_failure(std::string& out, std::string_view cause) override {
    response_.set("status", "failed");
    response_.set("error", Json::object({{"code", "server_error"}, {"message", cause}}));
    send(out, "failed", {{"response", response_}});
  }

 private:
  void start(std::string& out, const Choice& /*choice*/) override {
    send(out, "created", {{"response", response_}});
    send(out, "in_progress", {{"response", response_}});
  }

  void open_block(std::string& out) override {
    const ReplyBlock& block = blocks().back();
    item_id_ = random_id(block.kind == kCall ? "fc_" : block.kind == kText ? "msg_" : "rs_");
    send_of_item(out, "output_item.added", "item", output_item(block, item_id_, /*is_done=*/false));
    if (block.kind != kCall) {
      send_of_item(out, "content_part.added", "part", content_part(block));
    }
  }

  void extend_block(std::string& out, std::string_view text) override {
    send_of_item(out, text_event("delta"), "delta", text);
  }

  void close_block(std::string& out) override {
    const ReplyBlock& block = blocks().back();
    send_of_item(out, text_event("done"), block.kind == kCall ? "arguments" : "text", block.text);
    if (block.kind != kCall) {
      send_of_item(out, "content_part.done", "part", content_part(block));
    }
    output_.push_back(output_item(block, item_id_, /*is_done=*/true));
    send_of_item(out, "output_item.done", "item", output_.back());
  }

  Json finish(std::string& out, const Choice& choice, const Finish& /*finish*/) override {
    std::string_view status = "completed";
    if (reader().outcome() == Outcome::kUnfinished) {
      status = "incomplete";
      response_.set("incomplete_details", Json::object({{"reason", "max_output_tokens"}}));
    } else if (reader().outcome() == Outcome::kAborted) {
      status = "failed";
      response_.set("error", Json::object({{"code", "server_error"}, {"message", "aborted"}}));
    }
    response_.set("status", status);
    response_.set("output", std::move(output_));
    response_.set("usage", usage(choice));
    if (store_ != nullptr) {
      store();
    }
    send(out, status, {{"response", response_}});
    return std::move(response_);
  }

  Json usage(const Choice& choice) const {
    const size_t input_tokens = choice.request().prompt.size();
    return Json::object(
        {{"input_tokens", input_tokens},
         {"input_tokens_details",
          Json::object({{"cached_tokens", choice.cached_tokens}, {"cache_write_tokens", 0}})},
         {"output_tokens", choice.completion_tokens},
         {"output_tokens_details",
          Json::object({{"reasoning_tokens", reader().reasoning_tokens()}})},
         {"total_tokens", input_tokens + choice.completion_tokens}});
  }

  void store() {
    // Opens the assistant's message, which even an empty reply has.
    conversation_.add_text("assistant", {});
    for (const ReplyBlock& block : blocks()) {
      if (block.kind == kCall) {
        conversation_.add_call(block.call_id, block.name, block.text);
      } else if (block.kind == kText) {
        conversation_.add_text("assistant", block.text);
      } else {
        conversation_.add_reasoning(block.text);
      }
    }
    store_->put({response_["id"].as_string(), response_.dump(), std::move(conversation_)});
  }

  std::string text_event(std::string_view stage) const {
    const Piece::Kind kind = blocks().back().kind;
    const char* subject = kind == kCall   ? "function_call_arguments"
                          : kind == kText ? "output_text"
                                          : "reasoning_text";
    return sapwood::format("{}.{}", subject, stage);
  }

  // An event about the last block.
  void send_of_item(std::string& out, std::string_view type, const char* key, Json value) {
    Json::Object members = {{"output_index", blocks().size() - 1}};
    if (!type.starts_with("output_item")) {
      members.emplace_back("item_id", item_id_);
    }
    if (!type.starts_with("output_item") && blocks().back().kind != kCall) {
      members.emplace_back("content_index", 0);
    }
    if (type.starts_with("output_text")) {
      members.emplace_back("logprobs", Json::array());
    }
    members.emplace_back(key, std::move(value));
    send(out, type, std::move(members));
  }

  void send(std::string& out, std::string_view type, Json::Object members) {
    members.emplace(members.begin(), "type", sapwood::format("response.{}", type));
    members.emplace_back("sequence_number", events_++);
    write_typed_event(out, std::move(members));
  }

  ResponseStore* store_;  // null if the response is not to be kept
  Json response_;
  Transcript conversation_;
  Json::Array output_;   // the closed blocks
  std::string item_id_;  // of the last block
  int events_ = 0;
};

}  // namespace

Json empty_response(const Call& call) {
  Json response = Json::object({{"id", random_id("resp_")},
                                {"object", "response"},
                                {"created_at", std::time(nullptr)},
                                {"model", call.service.model_name},
                                {"status", "in_progress"},
                                {"error", nullptr},
                                {"incomplete_details", nullptr},
                                {"output", Json::array()},
                                {"usage", nullptr}});
  const Json::Object repeated = {
      {"background", false},
      {"instructions", nullptr},
      {"max_output_tokens", nullptr},
      {"metadata", Json::object()},
      {"parallel_tool_calls", true},
      {"previous_response_id", nullptr},
      {"reasoning", nullptr},
      {"store", true},
      {"temperature", nullptr},
      {"text", Json::object({{"format", Json::object({{"type", "text"}})}})},
      {"tool_choice", "auto"},
      {"tools", Json::array()},
      {"top_p", nullptr},
      {"truncation", "disabled"}};
  for (const auto& [name, fallback] : repeated) {
    response.set(name, call.body[name].is_null() ? fallback : call.body[name]);
  }
  return response;
}

std::unique_ptr<ReplyWriter> make_response_writer(Call& call, ChatRules rules, Json response,
                                                  Transcript conversation) {
  return std::make_unique<ResponseWriter>(call, std::move(rules), std::move(response),
                                          std::move(conversation));
}

}  // namespace sapwood
