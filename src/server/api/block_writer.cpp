#include "server/api/block_writer.h"

#include <utility>

namespace sapwood {

BlockWriter::BlockWriter(Call& call, ChatRules rules)
    : rules_(std::move(rules)), reader_(rules_, call.tokenizer()) {
  call.fields.refuse({"logprobs", "top_logprobs"});
  if (call.fields.integer("n", 1).value_or(1) != 1) {
    call.fields.fail("n", "is not supported, other than as 1");
  }
}

void BlockWriter::write_chunk(std::string& out, const Choice& choice, const Chunk& chunk) {
  if (choice.is_first_chunk()) {
    start(out, choice);
  }
  for (const Piece& piece : reader_.read(chunk)) {
    add(out, piece);
  }
  if (chunk.finish) {
    if (is_open_ && chunk.finish->reason != FinishReason::kStop) {
      blocks_.back().is_whole = false;
    }
    close(out);
    whole_ = finish(out, choice, *chunk.finish);
  }
}

void BlockWriter::write_whole(std::string& out, std::span<const Choice> choices,
                              std::span<const Chunk> chunks) {
  std::string events;
  write_chunk(events, choices.front(), chunks.front());
  whole_.dump_to(out);
}

void BlockWriter::write_typed_event(std::string& out, const Json& document) {
  out.append("event: ").append(document["type"].as_string()).append("\ndata: ");
  document.dump_to(out);
  out += "\n\n";
}

void BlockWriter::add(std::string& out, const Piece& piece) {
  using enum Piece::Kind;
  if (piece.kind == kCallEnd) {
    blocks_.back().is_whole = true;
    close(out);
    return;
  }
  if (piece.kind == kCall) {
    close(out);
    blocks_.push_back({.kind = kCall,
                       .name = piece.text,
                       .call_id = reader_.call_id(piece.text, calls_++),
                       .is_whole = false});
  } else if (piece.kind != kArguments && !(is_open_ && blocks_.back().kind == piece.kind)) {
    close(out);
    blocks_.push_back({.kind = piece.kind});
  }
  if (!std::exchange(is_open_, true)) {
    open_block(out);
  }
  if (piece.kind != kCall) {
    blocks_.back().text += piece.text;
    extend_block(out, piece.text);
  }
}

void BlockWriter::close(std::string& out) {
  if (std::exchange(is_open_, false)) {
    close_block(out);
  }
}

}  // namespace sapwood
