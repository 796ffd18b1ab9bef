"""Templates of our own for comparing with transformers: written cases and random expressions."""

STATEMENTS = {
    "trim and lstrip": "a\n  {% if true %}\n b\n\t{% endif %}\n  {# c #}\n  {{ 'd' }}\n e\n\n",
    "minus and plus": "a \n {%- if true -%} \n b\n  {%+ endif +%}\n c {#- x -#} d {{- 'e' -}} f"
    "\n  {#+ y +#}\n{{+ 'g' }}\u00a0\u3000{%- set x = 1 %} {% set y = 2 %} h",
    "line endings": "a\r\n{% if true %}\r\nb\rc{{ 'd\r\ne' }}{% endif %}\r\n",
    "raw": "  {% raw %}\n{{ a }}{% if %}\n  {% endraw %}\nb {%- raw -%} {# c #} {%- endraw -%} d",
    "braces in text": "{ {a} }} %} #} {{ {'a': {'b': 1}} }}{{ '}}' }}{",
    "escapes": r"""{{ 'a\n\t\\\'\"\x41\u00e9\U0001F642\101\0\q\é' "b" 'c' }}""" "{{ 'x\\\ny' }}",
    "numbers": "{{ 1_000, 0x1F, 0o17, 0b11, 1e3, 1.5E-7, 2_0.2_5, [[1, 2]].0.1, 1e16, 1e22 }}",
    "precedence": "{{ -2 ** 2, 2 ** 3 ** 2, 1 + 2 * 3 - 4 // 3, 'a' + 1 ~ 2 * 3, not 1 in [2] }}"
    "{{ -3 | abs, 1 < 2 < 3 > 4, 1 if 0 else 2 if 0 else 3, 1 if 0, 0 or '' and 3, (1,), () }}"
    "{{ 6 is divisibleby 3 and 1 is not in [1], 'a' not in 'b', 2 * 'ab' | length }}",
    "branches": "{% for i in range(4): %}{% if i == 0 %}a{% elif i == 1 %}b{% elif i == 2 %}"
    "{% else %}d{% endif %}{% endfor %}{% print 1 + 1 %}",
    "loop variable": "{% for c in 'añb' %}{{ loop.index, loop.index0, loop.revindex, loop.first,"
    " loop.revindex0, loop.last, loop.length, loop.previtem, loop.nextitem, loop.depth,"
    " loop.cycle('x', 'y'), loop.changed(c == 'a'), loop['index'], loop.nothing }}{% endfor %}",
    "loop else": "{% for i in [] %}a{% else %}b{% endfor %}{% for i in [1] %}c{% else %}d"
    "{% endfor %}{% for i in [1] %}{% break %}{% else %}e{% endfor %}"
    "{% for i in nothing %}f{% else %}g{% endfor %}",
    "lazy loop condition": "{% set ns = namespace(done=false) %}"
    "{% for i in range(9) if not ns.done %}{{ i }}{% set ns.done = i > 2 %}{% endfor %}"
    "{% for i in range(9) if i is even %}{{ loop.length }}{{ loop.last }}{% endfor %}",
    "nested loop controls": "{% for i in range(4) %}{% for j in range(4) %}{% if j > i %}"
    "{% break %}{% elif j == 1 %}{% continue %}{% endif %}{{ j }}{% endfor %}{{ loop.index }};"
    "{% endfor %}",
    "recursive loop": "{% for x in [1, [2, [3]], 4] recursive %}"
    "{{ '(' ~ loop(x) ~ ')' if x is iterable else x ~ '@' ~ loop.depth0 }}{% endfor %}",
    "unpacking": "{% set a, (b, c) = 1, 'xy' %}{{ a }}{{ b }}{{ c }}"
    "{% for k, v in {'p': 1, 'q': 2}.items() %}{{ k }}{{ v }}{% endfor %}",
    "scopes": "{% set x = 1 %}{% for i in [1, 2] %}{{ x }}{% set x = x + i %}{{ x }}{% endfor %}"
    "{{ x }}{{ i }}{% if true %}{% set y = 5 %}{% endif %}{{ y }}"
    "{% with x = 7, z = x %}{{ x }}{{ z }}{% set y = 6 %}{% endwith %}{{ x }}{{ y }}"
    "{% generation %}{% set y = 8 %}{{ y }}{% endgeneration %}{{ y }}",
    "shadowed inputs": "{% set messages = messages[1:] %}{{ messages | length }}"
    "{% if tools is none %}{% set range = 3 %}{% endif %}{{ range }}{{ documents }}",
    "namespaces": "{% set ns = namespace({'a': 1}, b=[]) %}{% for i in range(3) %}"
    "{% set ns.b = ns.b + [i] %}{% set ns.c %}<{{ i }}>{% endset %}{% endfor %}"
    "{{ ns }}{{ ns['a'] }}{{ ns.d is defined }}",
    "macros": "{% macro f(a, b=a ~ '!', c=none) %}{{ a, b, c, late }}{% endmacro %}"
    "{% set late = 1 %}{{ f(1) }}{{ f(c=2, a=3) }}{{ f() }}{{ f(*[4, 5], **{'c': 6}) | length }}"
    "{% for late in [2] %}{{ f(0) }}{% endfor %}",
    "extra arguments": "{% macro f(a) %}{{ a, varargs, kwargs }}{% endmacro %}"
    "{{ f(1) }}{{ f(1, 2, 3, x=4) }}",
    "recursive macros": "{% macro even(n) %}{{ 'yes' if n == 0 else odd(n - 1) }}{% endmacro %}"
    "{% macro odd(n) %}{{ 'no' if n == 0 else even(n - 1) }}{% endmacro %}{{ even(91) }}",
    "call blocks": "{% macro each(xs) %}{% for x in xs %}[{{ caller(x) }}]{% endfor %}"
    "{% endmacro %}{% set t = '!' %}{% call(x, y=2) each('ab') %}{{ x }}{{ y }}{{ t }}"
    "{% endcall %}",
    "set and filter blocks": "{% set a | trim | upper %} x{{ 1 }} {% set b = 2 %}{% endset %}"
    "{{ a }}{{ b }}{% filter replace('a', 'b') | indent(2, true) %}a\nc{% endfilter %}",
    "generators": "{% set g = [1, 2, 3] | select %}{{ g | first }}{{ g | list }}{{ g | list }}"
    "{{ 'true' if [] | select else 'false' }}",
    "markup": "{{ \"it's <\" + '<b>' | safe + '&' }}{{ '<' ~ '<' | safe }}{{ '<' | e | e }}"
    "{{ ('%s' | safe) % '<' }}{{ ('{}' | safe).format('>') }}{{ ['a' | safe] }}"
    "{{ ('a b' | safe).split()[0] + '<' }}{{ ', ' | safe | trim + '\"' }}",
    "helpers": "{% set j = joiner('|') %}{% set c = cycler(1, 2) %}{% for i in range(3) %}"
    "{{ j() }}{{ c.next() }}{{ c.current }}{% endfor %}{{ c.reset() }}{{ c.next() }}"
    "{{ dict([('a', 1)], b=2), range(3), range(9, 0, -4) | list, strftime_now('%%|%z|%Y') }}",
    "methods before items": "{% set d = {'items': 1, 'pop': 2, 'x': 3} %}{% set f = d.get %}"
    "{{ d['items'], d.items(), d.pop, d['pop'], d.x, f('x'), d.keys(), d.values(), d.__class__ }}",
    "unknown filter that never runs": "{% if false %}{{ 1 | nothing }}{% endif %}"
    "{{ (1 is nothing) if false else 2 }}",
    "grouping": "{% for role, group in messages | groupby('role') %}{{ role, group | length }}"
    "{% endfor %}{% for g in messages | groupby('role') %}{{ g.grouper, g.list[0] }}{% endfor %}",
}

FAILURES = [
    "{{ nothing.a }}",
    "{{ nothing + 1 }}",
    "{{ nothing() }}",
    "{{ 'a' + 1 }}",
    "{{ 1 // 0 }}",
    "{{ 1 in 'a' }}",
    "{{ none | length }}",
    "{{ [1] | select | length }}",
    "{{ nothing | tojson }}",
    "{{ [1].append(2) }}",
    "{{ {'a': 1}.update(b=2) }}",
    "{{ range(100001) }}",
    "{{ '%s %s' % 1 }}",
    "{{ 'a'.split('') }}",
    "{{ 'a' | trim(1, 2) }}",
    "{% set a, b = [1] %}",
    "{% set messages.a = 1 %}",
    "{% set ns = namespace(_a=1) %}",
    "{% for i in 3 %}{% endfor %}",
    "{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}",
    "{% macro f(a) %}{% endmacro %}{{ f(b=2) }}",
    "{% for i in [] %}{{ i | nothing }}{% endfor %}",
    "{% break %}",
    "{% do 1 %}",
    "{% if 1 %}{% endfor %}",
    "{{ 1 + }}",
    "{{ (1 }}",
    "{{ 'a }}",
    "{# a",
]

WORDS = ["", " ", "a", "ab", "B", "a b", ",", "\n", "\r\n", "\t", "it's", '"', "<&>", "\\", "-"]
WORDS += ["12", "-3.5", "0x1f", "1_0", "é", "ß", "İ", "ǅ", "ﬁ", "ΟΣ", "天", "🙂", "\u3000", "\x7f"]
FLOATS = ["0.0", "0.5", "2.5", "(-1.25)", "0.1", "1e-05", "1234567.891", "1e+16", "3.0", "2.675"]

# In these patterns, $X stands for a random expression of kind X: Text, Integer, Number, Boolean,
# List of texts, Row of integers, Dict, list of Objects, or Anything.
PATTERNS = {
    "T": """
        $T + $T; $A ~ $A; $T * $I; $T[$I]; $T[$I:$I]; $T[::$I]; $T[$I:$I:$I]; $T[:$I]; $L[$I]
        $T.strip(); $T.lstrip($T); $T.rstrip($T); $T.upper(); $T.lower(); $T.title()
        $T.capitalize(); $T.swapcase(); $T.casefold(); $T.replace($T, $T); $T.replace($T, $T, $I)
        $T.join($L); $T.center($I, '·'); $T.ljust($I); $T.rjust($I); $T.zfill($I)
        $T.expandtabs($I); $T.removeprefix($T); $T.removesuffix($T); $T.partition($T)[$I]
        $T.rpartition($T) | string; $A | string; $A | trim; $T | trim($T); $A | upper; $T | lower
        $T | title; $T | capitalize; $T | center($I); $A | replace($T, $A); $T | reverse
        $T | indent; $T | indent($I, $B, $B); $T | indent(width=$T); $T | truncate(6, $B, '…', $I)
        $T | first; $T | last; $L | join($T); $R | join; $O | join(',', attribute='k'); $L | max
        $L | min(case_sensitive=$B); ($A | e) ~ ''; $T | urlencode; $D | urlencode; $A | tojson
        $A | tojson(indent=$I, sort_keys=$B); $A | tojson($B, separators=(';', '='))
        '%s|%r|%a' % ($A, $A, $T); '%5s|%-5.2s|%%' % ($T, $T); '%(k)s' % $D; '%s' | format($A)
        '%d|%+05d|%#x|%-4o|%.3i' % ($N, $I, $I, $I, $I); '%*d|%c' % ($I, $I, 233)
        '%f|%.2e|%g|%08.3f|% G' % ($N, $N, $N, $N, $N); '{}{{{!r}}}'.format($A, $A)
        '{1}{0[0]}{d.k}'.format($L, $A, d=$D); '{:*^7}|{:>{}.2}'.format($T, $T, 4)
        '{:,}|{:+08,d}|{:#b}|{:_X}'.format($I * 1000, $I * 100, $I, $I * 99999)
        '{:.2f}|{:10.3}|{:.0%}|{:012,.1f}|{:e}|{:<6}'.format($N, $N / 1, $N, $N, $N, $N)
    """,
    "I": """
        $I + $I; $I - $I; $I * $I; $I // $I; $I % $I; -$I; $I ** 2; $I | abs; $A | length; $A | int
        $T | int(7, 16); $T.find($T); $T.rfind($T, $I); $T.index($T); $T.count($T, $I, $I)
        $T.find($T, $I, $I); $R.count($I); $R.index($I); $R | sum; $R | max; $R | first; $R[$I]
        $O | sum(attribute='n', start=$I); $T | wordcount; $B + $B; ($I * 25) | round(-1)
    """,
    "N": """
        $N + $N; $N - $N; $N * $N; $N / $N; $N // $N; $N % $N; -$N; $N | abs; $A | float; $I
        $N | round; $N | round(2); $N | round(1, 'ceil'); $N | round(0, 'floor'); 2 ** -($I | abs)
    """,
    "B": """
        $A == $A; $A != $A; $N < $N; $T <= $T; $R > $R; $I < $I <= $I; $T in $T; $A in $L; not $A
        $T not in $D; $T.startswith($T); $T.endswith(($T, $T)); $T.startswith($T, $I, $I)
        $T.isdigit(); $T.isalpha(); $T.isalnum(); $T.isspace(); $T.islower(); $T.isupper()
        $T.istitle(); $T.isascii(); $T.isprintable(); $A is defined; $A is none; $A is string
        $A is mapping; $A is iterable; $A is sequence; $A is number; $A is integer; $A is float
        $A is boolean; $A is true; $A is false; $A is callable; $N is odd; $I is even; $T is lower
        $I is divisibleby($I); $A is eq($A); $I is ge($I); $A is in($R); $A is sameas(none)
    """,
    "L": """
        [$T, $T, $T]; $L + $L; $L[$I:]; $L[::-1]; $T.split(); $T.split($T); $T.split($T, $I)
        $T.rsplit($T, $I); $T.rsplit(none, $I); $T.split(maxsplit=$I); $T.splitlines($B); $T | list
        $L | sort; $L | sort($B, $B); $L | unique | list; $L | reverse | list; $D | list
        $L | map('upper') | list; $L | map('replace', $T, $T) | list; $L | select | list
        $L | reject('in', $L) | list; $O | map(attribute='k', default=$T) | list
    """,
    "R": """
        [$I, $I, $I]; $R * $I; $R[$I:$I:$I]; range($I) | list; range($I, $I, $I) | list; $R | sort
        $R | select('odd') | list; $R | reject('>', $I) | list; $O | map(attribute='n') | list
    """,
    "D": "{$T: $A, 'k': $T}; dict($D, n=$I); dict($D | dictsort($B, reverse=$B)); $D.copy()",
    "O": """
        [{'k': $T, 'n': $I}, {'n': $I, 'k': $T}, {'n': $I}]; $O + $O; $O | sort(attribute='n')
        $O | selectattr('k') | sort(attribute='k,n'); $O | rejectattr('n', 'lt', $I) | list
        $O | selectattr('k', 'defined') | list; $O | unique(attribute='n') | list
    """,
    "A": """
        $T; $I; $N; $B; $L; $R; $D; $O; ($A, $A); $A or $A; $A and $A; $A if $A else $A; $D[$T]
        $D.get($T); $D.get($T, $A); $A | default($A); $A | d($A, true); $A.k; $A[$I]
        $D | items | list; $R | batch(2, $A) | list; $R | slice(2, $A) | list; {$I: $N, none: $B}
    """,
}
CHOICES = {
    kind: [choice.strip() for line in text.strip().splitlines() for choice in line.split("; ")]
    for kind, text in PATTERNS.items()
}


def literal(rng, kind):
    def text():
        return ascii("".join(rng.choices(WORDS, k=rng.choice([1, 1, 2, 5]))))

    def integer():
        return str(rng.randint(-3, 9))

    makers = {
        "T": text,
        "I": integer,
        "N": lambda: rng.choice([*FLOATS, integer()]),
        "B": lambda: rng.choice(["true", "false"]),
        "L": lambda: f"[{', '.join(text() for _ in range(rng.randint(0, 4)))}]",
        "R": lambda: f"[{', '.join(integer() for _ in range(rng.randint(0, 5)))}]",
        "D": lambda: f"{{'k': {text()}, {text()}: {integer()}}}",
        "O": lambda: f"[{{'k': {text()}, 'n': {integer()}}}, {{'k': {text()}, 'n': 2}}]",
        "A": lambda: rng.choice(["none", "nothing", literal(rng, rng.choice("TINBLRD"))]),
    }
    return makers[kind]()


def fill(rng, pattern, depth):
    first, *rest = pattern.split("$")
    return first + "".join(f"({expression(rng, part[0], depth)}){part[1:]}" for part in rest)


def expression(rng, kind, depth):
    if depth == 0 or rng.random() < 0.3:
        return literal(rng, kind)
    return fill(rng, rng.choice(CHOICES[kind]), depth - 1)


def layout(rng, depth=2):
    """Random text and tags, for whitespace control."""

    def space():
        return "".join(rng.choices(["", " ", "\t", "\n", "\n", "x", "\u2003"], k=3))

    def tag(opener, inside, closer):
        left = rng.choice(["", "", "-", "+"])
        right = rng.choice(["", "", "-", "" if closer == "}}" or inside == "raw" else "+"])
        return f"{space()}{opener}{left} {inside} {right}{closer}{space()}"

    pieces = [tag("{{", "'v'", "}}"), tag("{#", "note", "#}")]
    pieces.append(tag("{%", "raw", "%}") + tag("{%", "endraw", "%}"))
    if depth:
        pieces.append(
            tag("{%", "if true", "%}") + layout(rng, depth - 1) + tag("{%", "endif", "%}")
        )
    return "".join(rng.choices(pieces, k=3))
