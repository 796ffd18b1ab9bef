// Jinja templates, which come with a checkpoint and run on what clients send.
#include <cctype>

#include "base/utf8.h"
#include "fuzz/target.h"
#include "text/template/jinja/builtins.h"
#include "text/template/jinja/error.h"
#include "text/template/jinja/interpreter.h"
#include "text/template/jinja/parser.h"

namespace sapwood::fuzz {
namespace {

constexpr jinja::Limits kLimits{.steps = 3000, .text_bytes = 20'000, .memory_bytes = 500'000};

// Short names for values at the edges, so that changing one word gives an operation a hard case.
constexpr std::string_view kVariables = R"({
  "s": " aé🦜 <b>\n1,ß ", "e": "", "n": 2, "m": -1, "x": 2.5, "huge": 1e308,
  "max": 9223372036854775807, "min": -9223372036854775808, "l": [3, 1, 2], "d": {"k": 1, "": []},
  "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": null}]})";

bool run(std::string_view input) {
  static const Json kValues = *Json::parse(kVariables);
  try {
    const std::string text = jinja::render(jinja::parse(input), kValues, kLimits);
    SAPWOOD_CHECK(std::ssize(text) <= kLimits.text_bytes);
    SAPWOOD_CHECK(is_valid_utf8(text) || !is_valid_utf8(input));
    return true;
  } catch (const jinja::TemplateError&) {
    return false;
  }
}

// Each table of built-in functions, and how one of them is called.
std::vector<std::pair<std::span<const jinja::Builtin>, std::string_view>> builtin_tables() {
  using namespace jinja;
  return {{text_filters(), "|"},  {number_filters(), "|"}, {collection_filters(), "|"},
          {predicates(), " is "}, {string_methods(), "."}, {sequence_methods(), "."},
          {dict_methods(), "."}};
}

// A call of the function for each count of arguments that it takes, found by trial.
void add_calls(std::string_view joint, std::string_view name, Texts& seeds) {
  const std::initializer_list<std::initializer_list<std::string_view>> arguments = {
      {""},
      {"n", "'k'", "l", "'string'"},
      {"n, n", "s, n", "n, 'k'", "s, s"},
      {"s, s, n", "s, n, m"}};
  for (const auto& choices : arguments) {
    [&] {
      for (const std::string_view self : {"s", "l", "x", "d", "messages"}) {
        for (const std::string_view choice : choices) {
          if (const auto call = format("{{{{ {}{}{}({}) }}}}", self, joint, name, choice);
              run(call)) {
            return seeds.push_back(call);
          }
        }
      }
    }();
  }
}

Texts seeds() {
  // NOLINTBEGIN(bugprone-suspicious-missing-comma): long templates take two lines
  Texts seeds{
      "{%- for a in messages if a.role -%}\r\n {{ loop.index0 ~ loop.previtem ~ loop.cycle(n, s) }}"
      "{% if loop.last %}{% break %}{% elif n %}{% continue %}{% endif %}{% else %}{% endfor +%}",
      "{% for k, v in d.items() %}{{ loop.changed(k) }}{{ loop.revindex }}{{ v }}{% endfor %}",
      "{% set ns = namespace(a=[], b=n) %}{% set ns.b = ns.a %}{{ ns.a.append(l) }}{{ ns }}",
      "{% macro f(a, b=n) %}{{ f(a - 1) if a else b }}{% endmacro %}{{ f(n, b=s) }}",
      "{% set t | upper %}a{# b #}{% endset %}{% raw %}{{{% endraw %}{% set a, b = 'ab' %}{{ t }}",
      "{% set ns = namespace(a=n) %}{% for a in [l, [l]] if ns.a recursive %}{% set ns.a = loop %}"
      "{{ loop(a) if a is iterable else loop.depth }}{% endfor %}{{ ns.a }}",
      "{% macro f() %}{{ caller(varargs, kwargs) }}{% endmacro %}"
      "{% with c = cycler(n, s), j = joiner() %}{% call(a, b) f(n, k=s) %}{{ c.next() ~ j() ~ a }}"
      "{% endcall %}{% endwith %}",
      "{% filter trim %}{% generation %} a {% endgeneration %}{% endfilter %}",
      "{{ n + m - n * m / n // n % n ** n }}{{ x // n % x ** m }}{{ -n }}{{ s * n }}{{ l * n + l "
      "}}",
      "{{ s[m] }}{{ s[n:m:n] }}{{ l[m:n:m] }}{{ d['k'] }}{{ l.0 }}{{ (n, x) }}{{ {n: l} }}",
      "{{ n < x <= max != s }}{{ n not in l and s in s or not e }}{{ l < l }}",
      R"({{ 'a\x41\u00e9\U0001F99C\101\n' "b" }}{{ 0x1f }}{{ 1_0.5e3 }})",
      "{{ '%s %5d %.2f %r %x %c %e' % (s, n, x, s, n, 65, x) }}{{ '%(k)s' % d }}",
      "{{ '{} {:>8} {:+08,.3f} {!r} {k:#x} {:{}}'.format(s, n, x, s, x, n, k=m) }}",
      "{{ range(m, n, n) | list }}{{ dict(a=n) }}{{ strftime_now('%d %b %Y') }}",
      "{{ messages | tojson(indent=n, sort_keys=true, ensure_ascii=true, separators=(s, s)) }}",
      "{{ messages | selectattr('role', 'eq', s) | map(attribute='role', default=n) | list }}",
      "{{ messages | sort(attribute='role', reverse=true) | groupby('role') }}",
      "{{ x | round(n, 'ceil') }}{{ '12' | int(n, base=16) }}{{ s | indent(n, first=true) }}"};
  // NOLINTEND(bugprone-suspicious-missing-comma)
  for (const auto& [table, joint] : builtin_tables()) {
    for (const jinja::Builtin& builtin : table) {
      if (std::isalpha(builtin.name.front()) != 0) {
        add_calls(joint, builtin.name, seeds);
      }
    }
  }
  return seeds;
}

Texts words() {
  Texts words = split_words(
      "s e n m x huge max min l d messages loop ns none true undefined 0 -0.0 2147483648 1114112 "
      "55296 (huge*huge) (huge*huge*0) [] {} () (s|safe) range(n) range(min,max) [l,d] *l **d "
      "{{ }} {% %} {%- -%} {# #} | . ~ ** // if else for in is not with endwith call endcall");
  for (const auto& table : builtin_tables()) {
    for (const jinja::Builtin& builtin : table.first) {
      words.emplace_back(builtin.name);
    }
  }
  for (const jinja::Builtin& builtin : jinja::global_functions()) {
    words.emplace_back(builtin.name);
  }
  // Values come up as often as functions.
  for (const std::string& value : split_words("s e m x huge max min l d 0 none")) {
    for (const char* form : {"(#)", "#,n", "n,#", "(-#)", "[#]", "(#|string)", " #", "# "}) {
      std::string word = form;
      words.push_back(word.replace(word.find('#'), 1, value));
    }
  }
  return words;
}

}  // namespace

const Target kTemplates{"templates", run, seeds, words, 512};

}  // namespace sapwood::fuzz
