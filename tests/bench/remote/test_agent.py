import ast
import sys
from pathlib import Path

import pytest

from sweepfit.bench.engine import probe
from sweepfit.bench.remote import agent


@pytest.mark.parametrize("script", [agent, probe])
def test_a_script_needs_only_python_3_8_s_grammar_and_the_standard_library(script):
    nodes = list(ast.walk(ast.parse(Path(script.__file__).read_text(), feature_version=(3, 8))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {module.partition(".")[0] for module in modules} <= sys.stdlib_module_names
