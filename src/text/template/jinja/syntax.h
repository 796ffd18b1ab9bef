// The syntax tree of a template. It never changes once parsed, so threads share it.
#pragma once

#include <string_view>
#include <vector>

#include "text/template/jinja/value.h"

namespace sapwood::jinja {

struct Builtin;

// The comments give each node's operands. A node with a name keeps it in `constant`.
struct Expression {
  enum class Type {
    kConstant,
    kName,
    kList,            // items...
    kTuple,           // items...
    kDict,            // key, value, key, value...
    kAttribute,       // owner
    kItem,            // owner, key
    kSlice,           // owner, start, stop, step
    kNot,             // operand
    kMinus,           // operand
    kPlus,            // operand
    kAnd,             // left, right
    kOr,              // left, right
    kArithmetic,      // left, right
    kComparisons,     // left, kRelation...
    kRelation,        // right
    kConditional,     // condition, if true, optionally if false
    kCall,            // callee, arguments...
    kFilter,          // self, arguments...
    kTest,            // self, arguments...
    kKeyword,         // the value of an argument `name=value`
    kSpread,          // the value of an argument `*value`
    kSpreadKeywords,  // the value of an argument `**value`
  };

  const std::string& name() const { return constant.text(); }

  Type type = Type::kConstant;
  int line = 0;
  int height = 1;  // of the tree below, which the parser bounds
  Value constant;
  std::vector<Expression> operands;
  Value (*arithmetic)(const Value& left, const Value& right) = nullptr;
  bool (*relation)(const Value& left, const Value& right) = nullptr;
  const Builtin* builtin = nullptr;  // null for an unknown filter or test that may never run
};

struct Statement;
using Block = std::vector<Statement>;

// The name under which the filters of a `set` or `filter` block find the text of its body.
inline constexpr std::string_view kBodyName = "(body)";

// The comments give each node's expressions, and after a semicolon its blocks.
struct Statement {
  enum class Type {
    kOutput,  // value
    kIf,      // conditions...; a block for each, optionally the else block
    kFor,     // target, iterable, optionally a condition; body, optionally the else block
    kSet,     // target, value; optionally a body
    kFilter,  // value; body
    kWith,    // target, value, target, value...; body
    kMacro,   // name, parameters...; body
    kCall,    // call, parameters...; body
    kBreak,
    kContinue,
  };

  Type type;
  int line;
  std::vector<Expression> expressions;  // a parameter is a kName, or a kKeyword with its default
  std::vector<Block> blocks;
  bool is_recursive = false;  // of a loop
  // A macro accepts these extra arguments only if its body mentions them.
  bool takes_varargs = false;
  bool takes_kwargs = false;
  bool takes_caller = false;
};

}  // namespace sapwood::jinja
