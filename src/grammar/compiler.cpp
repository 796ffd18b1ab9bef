#include "grammar/compiler.h"

#include <algorithm>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "grammar/compilation.h"
#include "grammar/grammar.h"

namespace sapwood {
namespace {

// Each of XGrammar's compilers remembers the masks of rules, which new schemas mostly share.
constexpr int64_t kRuleCacheBytes = int64_t{96} << 20;
constexpr size_t kMaxIdleCompilers = 2;
constexpr size_t kMaxEntries = 4096;

std::string_view name_of(Constraint::Kind kind) {
  switch (kind) {
    case Constraint::Kind::kJsonSchema:
      return "the JSON schema";
    case Constraint::Kind::kRegex:
      return "the regex";
    case Constraint::Kind::kEbnf:
      return "the EBNF grammar";
    case Constraint::Kind::kStructuralTag:
      return "the structural tag";
    case Constraint::Kind::kNone:
      break;
  }
  SAPWOOD_UNREACHABLE();
}

}  // namespace

class GrammarCompiler::Cache {
 public:
  using Outcome = Result<std::shared_ptr<const Grammar>>;

  Cache(std::function<GrammarVocabulary()> vocabulary, const GrammarLimits& limits)
      : make_vocabulary_(std::move(vocabulary)), limits_(limits) {}

  Outcome get(const Constraint& constraint) {
    std::unique_lock lock(mutex_);
    const auto [entry, is_new] = entries_.try_emplace({constraint.kind, constraint.text});
    entry->second.last_use = uses_++;
    if (!is_new) {
      const std::shared_future<Outcome> outcome = entry->second.outcome;
      lock.unlock();
      return outcome.get();
    }
    std::promise<Outcome> promise;
    entry->second.outcome = promise.get_future();
    lock.unlock();
    Outcome outcome = compile(constraint);
    promise.set_value(outcome);

    lock.lock();
    if (outcome) {
      entry->second.bytes = constraint.text.size() + (*outcome)->compiled.MemorySizeBytes();
      bytes_ += entry->second.bytes;
      evict();
    } else {
      entries_.erase(entry);  // a time limit may not be reached the next time
    }
    return outcome;
  }

 private:
  struct Entry {
    std::shared_future<Outcome> outcome;
    int64_t last_use = 0;
    int64_t bytes = 0;  // 0 while it compiles
  };

  Outcome compile(const Constraint& constraint) {
    std::call_once(has_vocabulary_, [this] { load_vocabulary(); });
    xgrammar::GrammarCompiler compiler = take_compiler();
    Result<xgrammar::CompiledGrammar> compiled = compile_guarded(compiler, constraint, limits_);
    if (!compiled) {
      return Error{.message = sapwood::format("{} cannot be compiled: {}", name_of(constraint.kind),
                                              compiled.error().message),
                   .kind = compiled.error().kind};
    }
    const std::scoped_lock lock(mutex_);
    if (idle_compilers_.size() < kMaxIdleCompilers) {
      idle_compilers_.push_back(std::move(compiler));
    }
    return std::make_shared<const Grammar>(Grammar{*std::move(compiled), special_tokens_});
  }

  void load_vocabulary() {
    GrammarVocabulary vocabulary = make_vocabulary_();
    for (const TokenId token : vocabulary.end_tokens) {
      std::erase(vocabulary.special_tokens, token);
      // XGrammar looks for end tokens only among those that it is given.
      vocabulary.tokens.resize(std::max<size_t>(vocabulary.tokens.size(), token + 1));
    }
    special_tokens_ = std::move(vocabulary.special_tokens);
    tokens_.emplace(vocabulary.tokens, xgrammar::VocabType::RAW, vocabulary.size,
                    vocabulary.end_tokens);
  }

  xgrammar::GrammarCompiler take_compiler() {
    const std::scoped_lock lock(mutex_);
    if (idle_compilers_.empty()) {
      // A budget covers one thread.
      return {*tokens_, /*max_threads=*/1, /*cache_enabled=*/true, kRuleCacheBytes};
    }
    xgrammar::GrammarCompiler compiler = std::move(idle_compilers_.back());
    idle_compilers_.pop_back();
    return compiler;
  }

  void evict() {
    while (bytes_ > limits_.cache_bytes || (bytes_ > 0 && entries_.size() > kMaxEntries)) {
      const auto oldest = std::ranges::min_element(entries_, {}, [](const auto& entry) {
        return std::pair(entry.second.bytes == 0, entry.second.last_use);
      });
      bytes_ -= oldest->second.bytes;
      entries_.erase(oldest);
    }
  }

  const std::function<GrammarVocabulary()> make_vocabulary_;
  const GrammarLimits limits_;
  std::once_flag has_vocabulary_;
  std::optional<xgrammar::TokenizerInfo> tokens_;
  std::vector<TokenId> special_tokens_;

  std::mutex mutex_;
  std::map<std::pair<Constraint::Kind, std::string>, Entry> entries_;
  int64_t uses_ = 0;
  int64_t bytes_ = 0;
  std::vector<xgrammar::GrammarCompiler> idle_compilers_;
};

GrammarCompiler::GrammarCompiler(std::function<GrammarVocabulary()> vocabulary,
                                 const GrammarLimits& limits)
    : cache_(std::make_unique<Cache>(std::move(vocabulary), limits)) {}

GrammarCompiler::~GrammarCompiler() = default;

Result<std::shared_ptr<const Grammar>> GrammarCompiler::compile(const Constraint& constraint) {
  if (constraint.text.size() > Constraint::kMaxBytes) {
    return invalid("{} may have at most {} bytes", name_of(constraint.kind), Constraint::kMaxBytes);
  }
  return cache_->get(constraint);
}

}  // namespace sapwood
