"""The binary must start on any x86-64, so wide instructions stay in their own namespaces."""

import os
import re
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("SAPWOOD", "build/sapwood")).parent
ARCHIVE = BUILD / "src/backend/cpu/libsapwood_cpu.a"


@pytest.mark.skipif(not ARCHIVE.exists(), reason="the binary is not in its build folder")
def test_only_functions_named_for_an_instruction_set_use_it():
    command = ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", ARCHIVE]
    functions = subprocess.check_output(command, text=True).split("\n\n")
    for instructions, namespaces in [
        (r":\tv", "avx2|avx_vnni|avx512|avx512_vnni|avx512_bf16|amx"),
        (r"%zmm|%k[0-7]", "avx512|avx512_vnni|avx512_bf16|amx"),
        (r"vpdpbusd", "avx_vnni|avx512_vnni"),
        (r"\tvdpbf16ps|\tvcvtne2ps2bf16", "avx512_bf16|amx"),
        (r"%tmm", "amx"),
    ]:
        names = [code.partition("\n")[0] for code in functions if re.search(instructions, code)]
        assert names
        assert [name for name in names if not re.search(f"cpu::({namespaces})::", name)] == []
