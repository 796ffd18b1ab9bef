// The Jinja engine's errors and limits. test_template_parity.py checks what it renders.
#include <gtest/gtest.h>

#include <random>

#include "text/template/jinja/error.h"
#include "text/template/jinja/interpreter.h"
#include "text/template/jinja/parser.h"
#include "text/template/jinja/printing.h"

namespace sapwood::jinja {
namespace {

constexpr Limits kTight{.steps = 300'000, .text_bytes = 100'000, .memory_bytes = 2'000'000};

// The output, or "line N: message".
std::string outcome(std::string_view source, const Limits& limits = kTight) {
  try {
    return render(parse(source), Json::object(), limits);
  } catch (const TemplateError& error) {
    return format("line {}: {}", error.line, error.what());
  }
}

using Case = std::pair<std::string, const char*>;

void expect_errors(std::initializer_list<Case> cases, const Limits& limits = kTight) {
  for (const auto& [source, words] : cases) {
    const std::string result = outcome(source, limits);
    EXPECT_TRUE(result.starts_with("line ") && result.find(words) != std::string::npos)
        << source.substr(0, 200) << " gave " << result.substr(0, 200);
  }
}

// Starts `ns.x` at `first`, replaces it by `next` many times, and then prints `last`.
std::string growing(std::string_view first, std::string_view next, int times,
                    std::string_view last = "''") {
  return format(
      "{{% set ns = namespace(x={}) %}}{{% for i in range({}) %}}{{% set ns.x = {} %}}"
      "{{% endfor %}}{{{{ {} }}}}",
      first, times, next, last);
}

TEST(Jinja, AListInANamespaceServesAsAQueue) {
  EXPECT_EQ(outcome("{% set ns = namespace(ids=[]) %}{% for id in 'abcd' %}"
                    "{% set _ = ns.ids.append(id) %}{% endfor %}"
                    "{{ ns.ids.pop(0) }}{{ ns.ids.pop() }}{{ ns.ids }}"),
            "ad['b', 'c']");
  expect_errors({{"{% set ns = namespace(ids=[]) %}{{ ns.ids.pop(0) }}", "out of range"},
                 {"{% set d = {'ids': []} %}{{ d.ids.append(0) }}", "unsafe"},
                 {"{% set ns = namespace(ids=[]) %}{% for i in range(9999) %}"
                  "{{ ns.ids.append(i) or '' }}{% endfor %}",
                  "steps"}});
}

TEST(Jinja, AnUnsupportedConstructIsNamedWithItsLine) {
  expect_errors({
      {"\n{% include 'a' %}", "line 2: the tag 'include' is not supported"},
      {"{# \n\n #}{% extends 'a' %}", "line 3: the tag 'extends' is not supported"},
      {"{{ 1\n | wordwrap }}", "line 2: the filter 'wordwrap' is not supported"},
      {"{% if true %}\n{{ 1 is prime }}{% endif %}", "line 2: the test 'prime' is not supported"},
      {"{{ [1] | map('shout') }}", "line 1: the filter 'shout' is not supported"},
      {"{{ 'a\nb' }}\n{{ 'a'.encode() }}", "line 3: 'str object' has no attribute 'encode'"},
      {"{{ '\\N{BULLET}' }}", "\\N{name} is not supported"},
      {"{{ 2 ** 64 }}", "integers beyond 64 bits"},
      {"{{ 9223372036854775807 + 1 }}", "integers beyond 64 bits"},
      {"{{ (-9223372036854775807 - 1) // -1 }}", "integers beyond 64 bits"},
      {"{{ 99999999999999999999 }}", "integers beyond 64 bits"},
  });
}

TEST(Jinja, BadSyntaxIsExplainedWithItsLine) {
  expect_errors({
      {"a\n{% for x in y %}\nb\n", "line 2: this block is never closed by 'endfor'"},
      {"{% if a -%}\n\n{% endfor %}", "line 3: the tag 'endfor' is out of place"},
      {"\r\n\r{{ a b }}", "line 3: expected '}}', not 'b'"},
      {"{{ 1 + }}", "expected an expression, not '}}'"},
      {"{{ a ? b }}", "unexpected character '?'"},
      {"\n{{ 'a\n }}", "line 2: a string is never closed"},
      {"{% raw %}a", "'raw' is never closed"},
      {"{% for x in y %}{% macro f() %}{% break %}{% endmacro %}{% endfor %}", "need a loop"},
      {"a\n\xff", "line 2: the text is not valid UTF-8"},
  });
}

TEST(Jinja, AFailureInsideAMacroHasTheMacrosLine) {
  EXPECT_EQ(outcome("{% macro f(x) %}\n{{ x.a.b }}\n{% endmacro %}\n{{ f({}) }}"),
            "line 2: 'dict object' has no attribute 'a'");
}

TEST(Jinja, OnlyNamespacesCanChange) {
  expect_errors({
      {"{{ [].append(1) }}", "'append' of 'list' object is unsafe"},
      {"{{ {'a': 1}.pop('a') }}", "'pop' of 'dict' object is unsafe"},
      {"{% set d = {} %}{% set d.a = 1 %}", "not a namespace"},
  });
}

TEST(Jinja, EndlessWorkMeetsTheStepLimit) {
  expect_errors({
      {"{% set r = range(9999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
       "steps"},
      {growing("[]", "[ns.x, ns.x]", 60, "ns.x == ns.x"), "steps"},
      {growing("'a' * 50000", "ns.x | upper", 9999), "steps"},
      {growing("'a' * 50000", "ns.x if 'b' not in ns.x", 9999), "steps"},
      {"{{ range(9999) | unique | list | length }}", "steps"},
  });
}

TEST(Jinja, EndlessTextMeetsTheTextLimit) {
  expect_errors({
      {"{% for i in range(9999) %}more than ten bytes{% endfor %}", "bytes of text"},
      {growing("'a'", "ns.x + ns.x", 99), "bytes of text"},
      {growing("[]", "[ns.x, ns.x]", 60, "ns.x | tojson(indent=9)"), "bytes of text"},
      {"{{ 'abc' * 9223372036854775807 }}", "bytes of text"},
      {"{{ 'a'.center(10 ** 15) }}", "bytes of text"},
      {"{{ '%999999999d' % 1 }}", "bytes of text"},
      {"{{ ('a' * 999).replace('', 'b' * 999) }}", "bytes of text"},
      {"{{ 'a' | indent(10 ** 15) }}", "bytes of text"},
  });
}

TEST(Jinja, EndlessValuesMeetTheMemoryLimit) {
  expect_errors({
      {"{{ [1, 2] * 9223372036854775807 }}", "bytes of memory"},
      {growing("[1]", "ns.x + ns.x", 99), "bytes of memory"},
      {growing("[]", "ns.x + ['a' * 90000]", 99), "bytes of memory"},
      {"{{ [1] | batch(10 ** 15, 0) }}", "bytes of memory"},
  });
}

TEST(Jinja, MemoryThatIsFreedCountsNoMore) {
  EXPECT_EQ(outcome(growing("''", "'a' * 90000", 99, "ns.x | length")), "90000");
}

TEST(Jinja, EndlessRecursionMeetsTheDepthLimit) {
  expect_errors(
      {
          {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "levels of recursion"},
          {"{% macro f(a=f()) %}{% endmacro %}{{ f() }}", "levels of recursion"},
          {"{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "levels of recursion"},
          {"{{ 'a' | map(*['map'] * 2000) }}", "levels of recursion"},
          {growing("1", "ns", 1, "ns"), "levels of recursion"},
          {growing("[]", "[ns.x]", 9999), "levels of nesting"},
      },
      Limits());
}

TEST(Jinja, ALongChainOfObjectsIsFreedWithoutRecursion) {
  EXPECT_EQ(outcome(growing("1", "namespace(next=ns.x)", 100'000, "'done'"), Limits()), "done");
}

TEST(Jinja, DeepSyntaxIsRefused) {
  const auto many = [](std::string_view piece) { return repeat_text(piece, 20'000); };
  for (const char* piece : {"-", "not ", "1 + ", "1 if 1 else ", "a.", "a | "}) {
    expect_errors({{format("{{{{ {}1 }}}}", many(piece)), "levels"}});
  }
  for (const auto& [open, close] : {std::pair{"(", ")"}, {"[", "]"}, {"f(", ")"}, {"a[", "]"}}) {
    expect_errors({{format("{{{{ {}1{} }}}}", many(open), many(close)), "levels"}});
  }
  expect_errors({{many("{% if 1 %}"), "levels"}});
}

TEST(Jinja, RandomPiecesRenderOrFailCleanly) {
  static constexpr std::string_view kPieces[] = {
      "{{",  "}}",     "{%",   "%}",     "{#",     "#}",    "-",      "+",    " ",
      "\n",  "'",      "\\",   "(",      ")",      "[",     "]",      "{",    "}",
      ":",   ",",      ".",    "|",      "=",      "*",     "%",      "1",    "1e",
      "0x",  "é",      "x",    "'%s{}'", " if ",   " is ",  " else ", " in ", " not ",
      "raw", "endraw", "set ", "for ",   "endfor", "call ", "list"};
  std::mt19937 random(7);
  int rendered = 0;
  for (int round = 0; round < 20'000; ++round) {
    const bool is_statement = round % 2 == 1;
    std::string source = is_statement ? "{% " : "{{ ";
    for (int count = 1 + random() % 7; count > 0; --count) {
      source += kPieces[random() % std::size(kPieces)];
    }
    source += round % 5 == 0 ? "" : is_statement ? " %}" : " }}";
    const std::string result = outcome(source);
    ASSERT_FALSE(result.starts_with("line 0")) << source;
    rendered += result.starts_with("line ") ? 0 : 1;
  }
  EXPECT_GT(rendered, 100);
}

}  // namespace
}  // namespace sapwood::jinja
