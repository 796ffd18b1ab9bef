"""No two files define a type of one name. The linker would let them share their inline code."""

import re
from collections import defaultdict

from test_layout import SOURCE, sources

NAMESPACE = re.compile(r"namespace ?(.*?) ?\{$")
DEFINITION = re.compile(r"(?:struct|class|enum class) (?:alignas\(\w+\) )?([\w:]+) (?:[^;]* )?\{")


def exported_types(text):
    namespaces = []
    for line in text.splitlines():
        if opened := NAMESPACE.match(line):
            namespaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            del namespaces[-1:]
        elif (defined := DEFINITION.match(line)) and "" not in namespaces:
            yield "::".join([*namespaces, defined[1]])


def test_each_type_has_one_file():
    files = defaultdict(set)
    for path in sources():
        for name in exported_types((SOURCE / path).read_text()):
            files[name].add(path)
    assert files["sapwood::Tensor"] == {"format/tensor.h"}
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
