// What the APIs share whose reply is one choice, as a list of blocks that open, grow and close.
#pragma once

#include <string>
#include <vector>

#include "server/api/reply_reader.h"
#include "server/api/routes.h"
#include "server/job.h"

namespace sapwood {

struct ReplyBlock {
  Piece::Kind kind;  // kReasoning, kText or kCall
  std::string text;  // of a call: its arguments
  std::string name;
  std::string call_id;
  bool is_whole = true;
};

// A reply that is not streamed takes the same course as a stream, with the events left unsent.
class BlockWriter : public ReplyWriter {
 public:
  void write_chunk(std::string& out, const Choice& choice, const Chunk& chunk) final;
  void write_end(std::string& /*out*/, std::span<const Choice> /*choices*/) final {}
  void write_whole(std::string& out, std::span<const Choice> choices,
                   std::span<const Chunk> chunks) final;

 protected:
  // Fails, in `call.fields`, on what a reply of this shape has no room for.
  BlockWriter(Call& call, ChatRules rules);

  virtual void start(std::string& out, const Choice& choice) = 0;
  // These three are about the last block. It is empty when it opens.
  virtual void open_block(std::string& out) = 0;
  virtual void extend_block(std::string& out, std::string_view text) = 0;
  virtual void close_block(std::string& out) = 0;
  // Returns the whole reply.
  virtual Json finish(std::string& out, const Choice& choice, const Finish& finish) = 0;

  const std::vector<ReplyBlock>& blocks() const { return blocks_; }
  const ReplyReader& reader() const { return reader_; }

  // Appends a server-sent event that is named after the document's type.
  static void write_typed_event(std::string& out, const Json& document);

 private:
  void add(std::string& out, const Piece& piece);
  void close(std::string& out);

  ChatRules rules_;
  ReplyReader reader_;
  std::vector<ReplyBlock> blocks_;
  bool is_open_ = false;
  int calls_ = 0;
  Json whole_;
};

}  // namespace sapwood
